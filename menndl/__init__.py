"""Labelled images and a compute budget in, an ensemble of evolved CNNs out.

The names in `__all__` are the public interface. Everything in the submodules may change.
"""

from ensemble.evaluation import EnsembleReport
from menndl.api.commands import doctor, ensemble, fit, job, retrain, search, status, supermodel
from menndl.api.doctor import Diagnosis
from menndl.api.status import RunStatus
from menndl.api.supermodel_request import SupermodelReport
from menndl.errors import MenndlError
from menndl.model import Model, load_model

__all__ = [
    "Diagnosis",
    "EnsembleReport",
    "MenndlError",
    "Model",
    "RunStatus",
    "SupermodelReport",
    "doctor",
    "ensemble",
    "fit",
    "job",
    "load_model",
    "retrain",
    "search",
    "status",
    "supermodel",
]
