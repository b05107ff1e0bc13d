"""Answer questions from stored runs and from data, without training."""
