"""A run's files. Nothing here takes a lock or stores a pickle, and a file appears only when it is whole."""
