"""Tell how unfamiliar an input is, from the Mahalanobis distance of its features from those of the training images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
from torch import Tensor, nn

from menndl.data.folds import deal_out
from menndl.genome.genes import Trunk
from menndl.graph.graph import INPUT, Graph
from menndl.nn.network import built
from menndl.store.data_file import read_manifest
from menndl.store.feature_cache import FeatureCache
from menndl.store.files import Arrays
from menndl.store.model_file import Familiarity, Member
from menndl.store.run import Run
from menndl.training.axes import shared_axes
from menndl.training.examples import Examples
from menndl.training.frozen import units_among
from menndl.training.rare_outputs import FEWEST_EXAMPLES

_DEPTHS, _MOST_FEATURES = 4, 512
# The sample takes about a second of a laptop's time, within these numbers of images.
_AFFORDABLE_MACS, _FEWEST_IMAGES, _MOST_IMAGES = 4e10, 160, 1500
# Features and directions that hardly vary are not blown up: these shares of the mean deviation and variance are added.
_DEVIATION_FLOOR, _RIDGE = 0.1, 0.01
_FOLDS, _QUANTILES, _FEWEST_UNSEEN = 4, 199, 40
_ACTIVATIONS = ("relu", "gelu", "silu", "hard_swish")
# The scores' distribution is drawn through a few knots, and has an exponential tail fitted to the highest.
_KNOTS, _TAIL_SHARE, _FEWEST_IN_TAIL = 9, 0.1, 4
# Roots show features that are too strong, logarithms those that have fallen silent, and directions a new mixture.
_VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "root": lambda features: np.sign(features) * np.sqrt(np.abs(features)),
    "log": lambda features: np.log(np.abs(features) + 1e-3),
    "direction": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12),
}


def fit_familiarity(
    member: Member, position: int, run: Run, labelled: Examples, unseen: np.ndarray, trunk: Trunk | None
) -> Familiarity:
    """Fit the spread of a member's features of labelled images, and learn how far from it fresh images lie.

    The member has not learnt from the `unseen` images. `trunk` is its first head's, whose features the run has.
    """
    data, graph, rng = read_manifest(run), member.graph, np.random.default_rng(0)
    fixed = _fixed_features(graph)
    stored = FeatureCache(run, trunk, data).of_labelled() if trunk else None
    affordable = int(np.clip(_AFFORDABLE_MACS / graph.cost().macs, _FEWEST_IMAGES, _MOST_IMAGES))
    count = affordable if stored is None else _MOST_IMAGES
    # Late layers set the images that they have learnt from apart, so those cannot stand for fresh ones there.
    measures_unseen = fixed is None and len(unseen) >= _FEWEST_UNSEEN
    nodes = (fixed,) if fixed else _nodes_of(graph, early_only=not measures_unseen)
    rows = rng.permutation(len(labelled))
    if measures_unseen:
        rows = np.append(rng.permutation(unseen)[: count // 3], rows[~np.isin(rows, unseen)])
    rows = rows[:count]
    if stored is None:
        network = built(graph, member.weights).tuned_for(labelled.source.device)
        with recording(dict(network.named_children()), nodes) as recorded:
            labelled.only(rows).logits(network)
    features, units = recorded(len(rows)) if stored is None else stored[rows], units_among(run, data, rows)
    starts = _channel_starts(graph, nodes[0]) if fixed else np.arange(features.shape[1])
    folds = [np.isin(rows, unseen)] if measures_unseen else folds_of(units)
    if fixed and len(columns := _shares_of_filters(graph, fixed)):
        arrays = familiarity_arrays(features[:, columns], np.arange(len(columns)), units, folds)
        return Familiarity(position, nodes, {**arrays, "columns": columns})
    are_values = any(node.name == fixed and node.operation == "flat_values" for node in graph.nodes)
    return Familiarity(position, nodes, familiarity_arrays(features, starts, units, folds, are_values))


def _shares_of_filters(graph: Graph, readout: str) -> np.ndarray:
    """Find the features that say how much of a signal each plain filter responds to.

    The others blur the test, and filters on standardised windows are blind to a change of scale.
    """
    nodes, footprints, start, found = {each.name: each for each in graph.nodes}, graph.footprints(), 0, list[int]()
    for name in nodes[readout].inputs:
        if name in nodes and nodes[name].operation == "filter_bank" and not nodes[name].arguments["local"]:
            found += range(start, start + cast(int, nodes[name].arguments["filters"]))
        start += footprints[name].shape[0]
    return np.array(found, int)


def _fixed_features(graph: Graph) -> str | None:
    """Name the node whose features a head takes, or else a simple model if that is all there is."""
    heads = (node.inputs[0] for node in graph.nodes if node.operation == "kernel_features")
    is_simple = not any(node.operation == "conv" or node.operation in _ACTIVATIONS for node in graph.nodes)
    return next(
        chain(heads, (node.name for node in graph.nodes if is_simple and node.operation == "flat_values")), None
    )


def folds_of(units: np.ndarray) -> list[np.ndarray]:
    """Mark the images of each of a few folds, with units kept whole."""
    folds = deal_out(np.zeros_like(units), units, np.arange(len(units)), np.full(_FOLDS, 1 / _FOLDS))
    return [folds == each for each in np.unique(folds)]


def familiarity_arrays(
    features: np.ndarray, starts: np.ndarray, units: np.ndarray, folds: Sequence[np.ndarray], are_values: bool = False
) -> Arrays:
    """Measure each fold by the spread of the other images. Keep the last spread, and the quantiles of all the scores.

    A spread of every image would lie nearer to fresh input than the measured ones did. If the features
    `are_values` of the examples themselves, their extremes are clipped, or the spread would show an unusual example.
    """
    channels, measured = np.add.reduceat(features, starts, axis=1), []
    for held_out in folds:
        arrays = {"channel_starts": starts}
        others = _without_extremes(channels[~held_out]) if are_values else channels[~held_out]
        for name, view in _VIEWS.items():
            spread = _spread(view(others), units[~held_out])
            arrays |= {f"{name}_{key}": each for key, each in spread.items()}
        measured.append(_log_distances(features[held_out], arrays))
    distances, units = np.concatenate(measured), np.concatenate([units[held_out] for held_out in folds])
    arrays |= {"typical": np.median(distances, axis=0), "deviation": distances.std(axis=0) + 1e-6}
    return arrays | {"held_out": _quantiles(_standardised(distances, arrays), units)}


def _without_extremes(values: np.ndarray) -> np.ndarray:
    """Clip each column's few highest and lowest values to the next."""
    ordered, clipped = np.sort(values, axis=0), min(FEWEST_EXAMPLES - 1, len(values) // 4)
    return values.clip(ordered[clipped], ordered[-1 - clipped])


def _quantiles(scores: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Give the scores that fresh input stays below with evenly spaced chances, even beyond those that were seen."""
    centred = scores - scores.mean()
    # A unit's scores count for fewer the more they agree.
    repeats = np.square(np.bincount(units, centred)).sum() / max(np.square(centred).sum(), 1e-12)
    count = max(2, len(np.unique(units)), round(len(scores) / max(1, repeats)))
    ordered = np.quantile(scores, (np.arange(count) + 0.5) / count, method="hazen")
    tail = min(count - 1, max(_FEWEST_IN_TAIL, round(_TAIL_SHARE * count)))
    knots = np.linspace(0, count - tail - 1, _KNOTS).astype(int)
    levels, start = np.arange(1, _QUANTILES + 1) / (_QUANTILES + 1), (count - tail) / (count + 1)
    # A Pareto tail is what an exponential one predicts if its rate is estimated from few values.
    excess = (ordered[-tail:] - ordered[knots[-1]]).sum() * (((1 - start) / (1 - levels)) ** (1 / tail) - 1)
    return np.interp(levels, (knots + 1) / (count + 1), ordered[knots]) + excess.clip(min=0)


def unfamiliarity(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Give the share of fresh images that lie nearer to the training images. Beyond the farthest, it nears one."""
    features = features[:, arrays["columns"]] if "columns" in arrays else features
    scores, known = _standardised(_log_distances(features, arrays), arrays), arrays["held_out"]
    step = 1 / (len(known) + 1)
    beyond = (scores - known[-1]).clip(min=0)
    return np.interp(scores, known, step * np.arange(1, len(known) + 1)) + step * beyond / (1 + beyond)


@contextmanager
def recording(modules: Mapping[str, nn.Module], nodes: Sequence[str]) -> Iterator[Callable[[int], np.ndarray]]:
    """Record each channel's mean at these nodes. Yield a function that gives them, for the number of images run."""
    batches: dict[str, list[Tensor]] = {name: [] for name in nodes}

    def record(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        batches[name].append((output.mean(tuple(range(2, output.ndim))) if output.ndim > 2 else output).float().cpu())

    def recorded(images: int) -> np.ndarray:
        arrays = (np.concatenate(each) for each in batches.values())
        # An image's mirror views follow one another.
        return np.concatenate([each.reshape(images, -1, each.shape[1]).mean(axis=1) for each in arrays], axis=1)

    with ExitStack() as hooks:
        for name in nodes:
            hooks.enter_context(modules[name].register_forward_hook(partial(record, name)))
        yield recorded


def _nodes_of(graph: Graph, early_only: bool) -> tuple[str, ...]:
    """Pick the readout and a few activations. Early ones tell another kind of image, and late ones another class."""
    activations = [node.name for node in graph.nodes if node.operation in _ACTIVATIONS]
    readouts = [
        node.name
        for node in graph.nodes
        if node.operation in ("global_max", "global_mean", "grid_mean", "token_grid_mean")
    ]
    if early_only:
        activations, readouts = _in_first_half(graph, activations) or activations[:1], []
    picks = activations[:: -max(1, len(activations) // _DEPTHS)][:_DEPTHS] + readouts[-1:]
    return tuple(picks or [graph.nodes[-1].name])


def _in_first_half(graph: Graph, names: Sequence[str]) -> list[str]:
    """Keep the named nodes that have fewer of the others before them than after, on the longest paths."""
    before, after = {INPUT: 0}, defaultdict[str, int](int)
    for node in graph.nodes:
        before[node.name] = max(before[each] + (each in names) for each in node.inputs)
    for node in reversed(graph.nodes):
        for each in node.inputs:
            after[each] = max(after[each], after[node.name] + (node.name in names))
    return [name for name in names if before[name] < after[name]]


def _channel_starts(graph: Graph, readout: str) -> np.ndarray:
    """Say where each channel's cells begin in a readout. They are added up: where things lie says little here."""
    node, footprints = next(each for each in graph.nodes if each.name == readout), graph.footprints()
    width, channels = footprints[readout].shape[0], footprints[node.inputs[0]].shape[0]
    single = {"grid_mean": 0, "token_grid_mean": channels}.get(node.operation, width)
    return np.append(np.arange(single), np.arange(single, width, max(1, (width - single) // channels)))


def _spread(features: np.ndarray, units: np.ndarray) -> dict[str, np.ndarray]:
    """Give the mean and scale that standardise features, and the matrix that then whitens them.

    Off the shared axes all directions get one variance. A whole covariance of few examples would span them.
    """
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    scale = 1 / (deviation + _DEVIATION_FLOOR * deviation.mean() + 1e-6)
    folded = _folded((features - mean) * scale)
    (axes, variances), width = shared_axes(folded, units, _MOST_FEATURES), folded.shape[1]
    total = np.square(folded).sum(axis=1).mean()
    floor = _RIDGE * total / width + 1e-6
    elsewhere = (max(0, total - variances.sum()) / max(1, width - len(axes)) + floor) ** -0.5
    whitening = elsewhere * np.eye(width) + axes.T * ((variances + floor) ** -0.5 - elsewhere) @ axes
    return {"mean": mean, "scale": scale, "whitening": whitening.astype(np.float32)}


def _folded(features: np.ndarray) -> np.ndarray:
    """Add up centred features in a fixed number of columns, which keeps distances nearly as they are."""
    if features.shape[1] > _MOST_FEATURES:
        features = np.pad(features, ((0, 0), (0, -features.shape[1] % _MOST_FEATURES)))
        features = features.reshape(len(features), -1, _MOST_FEATURES).sum(axis=1)
    return features.astype(float)


def _log_distances(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    features = np.add.reduceat(features, arrays["channel_starts"], axis=1)
    whitened = (
        _folded((view(features) - arrays[f"{name}_mean"]) * arrays[f"{name}_scale"]) @ arrays[f"{name}_whitening"]
        for name, view in _VIEWS.items()
    )
    return np.log(np.stack([np.linalg.norm(each, axis=1) for each in whitened], axis=1) + 1e-6)


def _standardised(distances: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Say by how many deviations each input is farther off than a typical one, in the view where it is farthest."""
    return ((distances - arrays["typical"]) / arrays["deviation"]).max(axis=1)
