"""Build a genome's network, train it, and store it."""
