"""Merge networks into one, skill by skill, and compress it. Works on any traceable torch module."""
