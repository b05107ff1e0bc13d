"""Build a Supermodel from a run's networks: choose or train members, merge, compress, store and measure."""
