"""The evidence for a model: scores with intervals, cross-validation, suspect labels and saliency."""
