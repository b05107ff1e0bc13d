class EnsembleError(ValueError):
    """The pool cannot give the ensemble that was asked for."""
