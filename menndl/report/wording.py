"""How metrics are named and printed, and the paragraph of methods for a paper."""

from collections.abc import Sequence
from importlib import metadata

from menndl.analysis.status import RunStatus
from menndl.data.dataset import Manifest
from menndl.evaluation.scores import Estimate, Evaluation
from menndl.settings import Settings
from menndl.store.backbone_file import Origin
from menndl.store.model_file import StoredModel
from menndl.support.units import readable
from menndl.task.inputs import INPUT_NOUNS, readable_shape

_PERCENTAGES = {"accuracy", "balanced_accuracy", "precision", "recall", "specificity", "interval_coverage"}
_TITLES = {"auc": "AUC", "f1": "F1", "r2": "R²", "rmse": "RMSE", "mae": "MAE"}


def metric_title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def metric_value(value: float, name: str, sign: str = "") -> str:
    return format(
        value, sign + (".2%" if name in _PERCENTAGES else ".4g" if name in ("rmse", "mae", "interval_width") else ".4f")
    )


def with_interval(estimate: Estimate, name: str, sign: str = "") -> str:
    value, low, high = (metric_value(each, name, sign) for each in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def interval_method(evaluation: Evaluation) -> str:
    units = f"the {evaluation.groups:,} groups" if evaluation.groups else "the examples"
    return f"Intervals are at 95%, from a bootstrap over {units}, and do not allow for another seed."


def search_methods(
    data: Manifest,
    settings: Sequence[Settings],
    statuses: Sequence[RunStatus],
    versions: dict[str, str],
    members: int,
    pretrained: Sequence[Origin],
) -> str:
    """Describe the data, the split, the search and the model, in sentences that a paper can take."""
    (channels, *size), task, own = data.preprocessing.image_shape, data.task, settings[0]
    outputs = {"classification": "classes", "multilabel": "labels", "regression": "numeric target(s)"}[task.kind]
    count, held_out = len(data.train_targets), len(data.validation_indices)
    validation = (
        f"{held_out:,} were held out for validation"
        if own.shares_validation
        else "each network held out a random tenth for validation"
    )
    by = f", by {data.description.unit}," if data.description else ""
    grouping = (
        "" if data.groups is None else f", with each of the {data.groups.max() + 1:,} groups{by} kept on one side"
    )
    sentences = [
        f"The data were {count + data.test_images:,} {INPUT_NOUNS[len(size)]}s, "
        f"{'resized to' if data.preprocessing.resized else 'of'} "
        f"{readable_shape(tuple(size))} with {channels} channel(s), and had {task.output_size} {outputs}.",
        f"A test set of {data.test_images:,} played no part in training or selection."
        if data.test_images
        else "There was no test set.",
        f"Of the other {count:,}, {validation}{grouping}.",
        "Networks were found by an evolutionary search with "
        + (", ".join(f"{name} {version}" for name, version in versions.items()) or "menndl")
        + f" ({own.protocol} protocol, augmentation {own.augment}, "
        f"seed {', '.join(str(each.seed) for each in settings)}).",
        f"It trained {sum(each.trained for each in statuses):,} networks "
        f"in {readable(sum(each.seconds for each in statuses))} "
        f"and ranked them by {own.metric.replace('_', ' ')} on validation.",
        f"The model is an ensemble of {members} of them." if members > 1 else "The model is one of them.",
    ]
    return " ".join([*sentences, _weights(pretrained)])


def model_methods(model: StoredModel, where: str) -> str:
    macs = sum(member.graph.cost().macs for member in model.members)
    return (
        f"A model of {len(model.members)} network(s), with {macs:,} multiply-adds for one input, was scored on {where} "
        f"with menndl {metadata.version('menndl')}. {_weights(model.pretrained)}"
    )


def _weights(pretrained: Sequence[Origin]) -> str:
    sources = "; ".join(f"{each.source} ({each.licence})" for each in dict.fromkeys(pretrained))
    return f"It uses the pretrained weights {sources}." if sources else "It uses no pretrained weights."
