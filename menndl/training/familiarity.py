"""Tell how unfamiliar an input is, from the Mahalanobis distance of its features from those of the training images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from torch import Tensor, nn

from menndl.graph.graph import Graph
from menndl.nn.network import built
from menndl.store.files import Arrays
from menndl.store.model_file import Familiarity, Member
from menndl.training.examples import Examples

_DEPTHS, _MOST_FEATURES = 4, 512
# The sample takes about a second of a laptop's time, within these numbers of images.
_AFFORDABLE_MACS, _FEWEST_IMAGES, _MOST_IMAGES = 4e10, 160, 1500
# Features and directions that hardly vary are not blown up: these shares of the mean deviation and variance are added.
_DEVIATION_FLOOR, _RIDGE = 0.1, 0.01
# Roots show features that are too strong, logarithms those that have fallen silent, and directions a new mixture.
_VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "root": lambda features: np.sign(features) * np.sqrt(np.abs(features)),
    "log": lambda features: np.log(np.abs(features) + 1e-3),
    "direction": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12),
}


def head_in(graph: Graph) -> str | None:
    """Name a head on a frozen trunk. It holds the features of training images, so none need be computed."""
    return next((node.name for node in graph.nodes if node.operation == "radial_basis"), None)


def fit_familiarity(member: Member, position: int, training: Examples, held_out: Examples) -> Familiarity:
    """Fit the spread of a member's features of training images, and measure held-out images by it."""
    if head := head_in(member.graph):
        mean, scale, centres = (member.weights[f"{head}.{name}"] for name in ("mean", "scale", "centres"))
        nodes = next(node.inputs for node in member.graph.nodes if node.name == head)
        sample = np.random.default_rng(0).permutation(centres)[:_MOST_IMAGES] / scale + mean
        own, others = np.split(sample, [max(1, 2 * len(sample) // 3)])
        starts = _channel_starts(member.graph, nodes[0])
    else:
        network, nodes = built(member.graph, member.weights).tuned_for(training.source.device), _nodes_of(member.graph)
        count = int(np.clip(_AFFORDABLE_MACS / member.graph.cost().macs, _FEWEST_IMAGES, _MOST_IMAGES))

        def features(examples: Examples) -> np.ndarray:
            with recording(dict(network.named_children()), nodes) as recorded:
                examples.logits(network)
            return recorded(len(examples))

        own = features(training.draw(2 * count // 3, np.random.default_rng(0)))
        others = features(held_out.evenly_spaced(count // 3))
        starts = np.arange(own.shape[1])
    own, arrays = np.add.reduceat(own, starts, axis=1), {"channel_starts": starts}
    arrays |= {f"{name}_{key}": each for name, view in _VIEWS.items() for key, each in _spread(view(own)).items()}
    distances = _log_distances(others, arrays)
    arrays |= {"typical": np.median(distances, axis=0), "deviation": distances.std(axis=0) + 1e-6}
    return Familiarity(position, nodes, arrays | {"held_out": np.sort(_scores(others, arrays))})


def unfamiliarity(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Give the share of held-out images that lie nearer to the training images. Beyond the farthest, it nears one."""
    scores, known, step = _scores(features, arrays), arrays["held_out"], 1 / (len(arrays["held_out"]) + 1)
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


def _nodes_of(graph: Graph) -> tuple[str, ...]:
    """Pick the readout and a few activations. Early ones tell another kind of image, and late ones another class."""
    activations = [node.name for node in graph.nodes if node.operation in ("relu", "gelu", "silu", "hard_swish")]
    readouts = [
        node.name
        for node in graph.nodes
        if node.operation in ("global_max", "global_mean", "grid_mean", "token_grid_mean")
    ]
    picks = activations[:: -max(1, len(activations) // _DEPTHS)][:_DEPTHS] + readouts[-1:]
    return tuple(picks or [graph.nodes[-1].name])


def _channel_starts(graph: Graph, readout: str) -> np.ndarray:
    """Say where each channel's cells begin in a readout. They are added up: where things lie says little here."""
    node, footprints = next(each for each in graph.nodes if each.name == readout), graph.footprints()
    width, channels = footprints[readout].shape[0], footprints[node.inputs[0]].shape[0]
    single = {"grid_mean": 0, "token_grid_mean": channels}.get(node.operation, width)
    return np.append(np.arange(single), np.arange(single, width, max(1, (width - single) // channels)))


def _spread(features: np.ndarray) -> dict[str, np.ndarray]:
    """Give the mean and scale that standardise features, and the matrix that then whitens them."""
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    scale = 1 / (deviation + _DEVIATION_FLOOR * deviation.mean() + 1e-6)
    folded = _folded((features - mean) * scale)
    variances, axes = np.linalg.eigh(folded.T @ folded / len(folded))
    whitening = axes / np.sqrt(variances.clip(min=0) + _RIDGE * variances.mean() + 1e-6)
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


def _scores(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Say by how many deviations each input is farther off than a typical one, in the view where it is farthest."""
    return ((_log_distances(features, arrays) - arrays["typical"]) / arrays["deviation"]).max(axis=1)
