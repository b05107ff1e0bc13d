"""Graphs as torch modules: building them, inheriting weights, and export."""
