"""Decide what to train next, and keep the workers fed. No torch and no MPI."""
