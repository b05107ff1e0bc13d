"""Scripts for batch schedulers."""
