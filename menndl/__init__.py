"""Labelled images and a compute budget in, an ensemble of evolved CNNs out.

The names in `__all__` are the public interface. Everything in the submodules may change.
"""

from typing import TYPE_CHECKING, Any

from menndl.support.collector import collector_paused
from menndl.support.signals import end_quietly_on_interrupt

end_quietly_on_interrupt()

with collector_paused():
    from ensemble.evaluation import EnsembleReport
    from ensemble.study import Study
    from menndl.analysis.inspection import DataReport
    from menndl.analysis.status import RunStatus
    from menndl.analysis.verification import Verification
    from menndl.api.commands import crossval, doctor, ensemble, fit, job, retrain, search, status, supermodel
    from menndl.api.evidence import audit, evaluate, explain
    from menndl.api.offline import download, export, inspect, networks, predict, report, study, verify
    from menndl.errors import MenndlError
    from menndl.evaluation.folds import CrossValidation
    from menndl.evaluation.scores import Evaluation
    from menndl.model import Model, load_model
    from menndl.runtime.doctor import Diagnosis
    from menndl.runtime.plugins import register_layer, register_metric
    from menndl.supermodel.request import SupermodelReport

if TYPE_CHECKING:
    from menndl.api.estimators import Classifier, Regressor

__all__ = [
    "Classifier",
    "CrossValidation",
    "DataReport",
    "Diagnosis",
    "EnsembleReport",
    "Evaluation",
    "MenndlError",
    "Model",
    "Regressor",
    "RunStatus",
    "Study",
    "SupermodelReport",
    "Verification",
    "audit",
    "crossval",
    "doctor",
    "download",
    "ensemble",
    "evaluate",
    "explain",
    "export",
    "fit",
    "inspect",
    "job",
    "load_model",
    "networks",
    "predict",
    "register_layer",
    "register_metric",
    "report",
    "retrain",
    "search",
    "status",
    "study",
    "supermodel",
    "verify",
]


def __getattr__(name: str) -> Any:
    # scikit-learn takes a second to import, which every command and every worker would pay.
    if name in ("Classifier", "Regressor"):
        from menndl.api import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module 'menndl' has no attribute {name!r}")
