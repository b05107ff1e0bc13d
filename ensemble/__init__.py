"""Select, combine and measure ensembles from stored logits. Knows nothing of how the networks were found."""
