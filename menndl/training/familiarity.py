"""Tell how unfamiliar an input is, from the distance of its features to those of the nearest training images."""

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

_NEIGHBOURS, _DEPTHS, _MOST_FEATURES = 3, 4, 512
# The sample takes about a second of a laptop's time, within these numbers of images.
_AFFORDABLE_MACS, _FEWEST_IMAGES, _MOST_IMAGES = 4e10, 160, 1500
# Features that hardly vary are not blown up: this share of the mean deviation is added to each one's.
_DEVIATION_FLOOR = 0.1
_ROWS_AT_ONCE = 4096


def head_in(graph: Graph) -> str | None:
    """Name a head on a frozen trunk. It holds the features of training images, so none need be computed."""
    return next((node.name for node in graph.nodes if node.operation == "radial_basis"), None)


def fit_familiarity(member: Member, position: int, training: Examples, held_out: Examples) -> Familiarity:
    """Sample a member's features of training images, and measure the distances of held-out images from them."""
    if head := head_in(member.graph):
        mean, scale, centres = (member.weights[f"{head}.{name}"] for name in ("mean", "scale", "centres"))
        reference = _folded(centres[:: 1 + len(centres) // _MOST_IMAGES])
        nodes = next(node.inputs for node in member.graph.nodes if node.name == head)
        distances = _distances(reference, reference, skipped=1)
    else:
        network, nodes = built(member.graph, member.weights).tuned_for(training.source.device), _nodes_of(member.graph)
        count = int(np.clip(_AFFORDABLE_MACS / member.graph.cost().macs, _FEWEST_IMAGES, _MOST_IMAGES))

        def features(examples: Examples) -> np.ndarray:
            with recording(dict(network.named_children()), nodes) as recorded:
                examples.logits(network)
            return recorded(len(examples))

        own = features(training.draw(2 * count // 3, np.random.default_rng(0)))
        mean, deviation = own.mean(axis=0), own.std(axis=0)
        scale = 1 / (deviation + _DEVIATION_FLOOR * deviation.mean() + 1e-12)
        reference = _folded((own - mean) * scale)
        distances = _distances(_folded((features(held_out.evenly_spaced(count // 3)) - mean) * scale), reference)
    arrays = {"mean": mean, "scale": scale, "reference": reference, "held_out": np.sort(distances)}
    return Familiarity(position, nodes, arrays)


def unfamiliarity(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Give the share of held-out images that lie nearer to the training images. Beyond the farthest, it nears one."""
    distances = _distances(_folded((features - arrays["mean"]) * arrays["scale"]), arrays["reference"])
    known, step = arrays["held_out"], 1 / (len(arrays["held_out"]) + 1)
    within = np.interp(distances, np.append(0, known), step * np.arange(len(known) + 1))
    return np.where(distances > known[-1], 1 - step * known[-1] / distances.clip(min=1e-12), within)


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


def _folded(features: np.ndarray) -> np.ndarray:
    """Add up centred features in a fixed number of columns, which keeps distances nearly as they are."""
    if features.shape[1] > _MOST_FEATURES:
        features = np.pad(features, ((0, 0), (0, -features.shape[1] % _MOST_FEATURES)))
        features = features.reshape(len(features), -1, _MOST_FEATURES).sum(axis=1)
    return features.astype(np.float32)


def _distances(points: np.ndarray, reference: np.ndarray, skipped: int = 0) -> np.ndarray:
    def nearest(rows: np.ndarray) -> np.ndarray:
        squares = np.square(rows).sum(axis=1, keepdims=True) - 2 * rows @ reference.T + np.square(reference).sum(axis=1)
        return np.sqrt(np.sort(squares, axis=1)[:, skipped : skipped + _NEIGHBOURS].clip(min=0)).mean(axis=1)

    return np.concatenate(
        [nearest(rows) for rows in np.array_split(points.astype(float), 1 + len(points) // _ROWS_AT_ONCE)]
    )
