"""The recipes of the table: ways to make one member of an ensemble, each of which becomes a genome of menndl."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from menndl.genome.backbones import BACKBONES, shared_readouts, trunk_graph
from menndl.genome.designs import NAMED_DESIGNS, at_width
from menndl.genome.genes import RANDOM_FILTERS, Genome, Training, Trunk
from menndl.genome.random_filters import work_of_one_filter
from menndl.genome.segmenters import SegmenterFamily, can_encode
from menndl.genome.simple import simple_genome
from menndl.genome.space import Problem

_BACKBONES = {
    "atto": BACKBONES["timm/convnext_atto.d2_in1k"],
    "tiny": BACKBONES["timm/convnext_tiny.fb_in22k"],
    "dinov2": BACKBONES["facebook/dinov2-small"],
    "efficientnet": BACKBONES["timm/efficientnet_b0.ra_in1k"],
    "resnet18": BACKBONES["timm/resnet18.a1_in1k"],
}
# Each is a backbone and the side of its input, by the number of axes. A backbone sees a volume in slices.
_FROZEN_PASSES = {
    2: (
        *(("atto", 64), ("atto", 128), ("atto", 224), ("efficientnet", 96), ("tiny", 64), ("tiny", 128)),
        *(("dinov2", 56), ("dinov2", 112), ("dinov2", 168)),
    ),
    3: (("atto", 64), ("dinov2", 56)),
}
_FILTER_COUNTS = {1: (256, 1024, 4096), 3: (16, 64)}
# Each is a backbone, the stages that are kept, the side of its input, and whether images are rotated by any angle.
_FINE_TUNES = (
    ("atto", 2, 96, False),
    ("atto", 3, 64, False),
    ("atto", 3, 64, True),
    ("atto", 3, 128, False),
    ("resnet18", 3, 64, False),
)
# By the number of axes. Each is a design, its width, about the side that it sees, and whether images are rotated.
_FROM_SCRATCH = {
    1: (
        ("plain", 16, None, False),
        ("plain", 48, None, False),
        ("flat", 16, None, False),
        ("residual", 32, None, False),
    ),
    2: (("plain", 16, 32, False), ("plain", 32, 32, False), ("plain", 16, 32, True), ("flat", 16, 64, False)),
    3: (("plain", 8, 30, False), ("flat", 16, 30, False), ("plain", 8, 60, False)),
}
_FINE_TUNING = Training("fine-tune", 1.0, 1.0, 16, label_smoothing=0.1, shift=0.07, flip=True)
_MUON = Training("muon", 1.0, 1.0, 32, label_smoothing=0.1, shift=0.07, flip=True)


@dataclass(frozen=True)
class Recipe:
    """A genome with a name that means the same on every data set.

    Attributes:
        name: Its family, and then what sets it apart.
        genome: What menndl trains.
        frozen_pass: For a head, names the pass over the examples that it shares with other heads.
        pass_macs: The multiply-adds of that pass for one example.
    """

    name: str
    genome: Genome
    frozen_pass: str = ""
    pass_macs: float = 0.0


def recipes_for(problem: Problem, examples: int, predicts_classes: bool) -> Iterator[Recipe]:
    """List the recipes for classes or numbers, for this many labelled examples of the problem's shape."""
    yield Recipe("linear", simple_genome(problem.image_shape, examples))
    yield from _heads(problem, examples)
    for recipe in (*_fine_tunes(problem), *_from_scratch(problem)):
        if predicts_classes:
            yield recipe
        else:
            training = replace(recipe.genome.training, label_smoothing=0.0)
            yield replace(recipe, genome=replace(recipe.genome, training=training))


def _heads(problem: Problem, examples: int) -> Iterator[Recipe]:
    shape, passes = problem.image_shape, {}
    for name, side in _FROZEN_PASSES.get(problem.dims, ()):
        whole = _BACKBONES[name].whole(side)
        passes[f"{name} {side}px"] = whole, trunk_graph(whole, shape).cost().macs
    for count in _FILTER_COUNTS.get(problem.dims, ()):
        passes[f"{count} random filters"] = (
            Trunk(RANDOM_FILTERS, RANDOM_FILTERS, count, 4, 4),
            count * work_of_one_filter(shape),
        )
    for name, (whole, macs) in passes.items():
        # A backbone's first readouts are the mean of every stage, a grid on the third, and the mean of the last.
        readouts = ("every stage", "stage 3 grid", "stage 4") if whole.is_pretrained else ("whole", "parts")
        for readout, trunk in zip(readouts, shared_readouts(whole, shape, examples), strict=False):
            training = Training("kernel-ridge", 1.0, 1.0, 0, 0.0, 0.0, False)
            yield Recipe(f"head {name} {readout}", Genome((), "mean", (), training, trunk=trunk), name, macs)


def _rotated(name: str, genome: Genome, is_rotated: bool) -> Recipe:
    if not is_rotated:
        return Recipe(name, genome)
    return Recipe(f"{name} rotated", replace(genome, training=replace(genome.training, rotate=180)))


def _fine_tunes(problem: Problem) -> Iterator[Recipe]:
    if problem.dims != 2:
        return
    for name, cut, side, is_rotated in _FINE_TUNES:
        trunk = replace(_BACKBONES[name].whole(side), cut=cut, frozen=1, grid=3, fixed_depthwise=name == "atto")
        genome = Genome((), "mean", (), _FINE_TUNING, trunk=trunk)
        yield _rotated(f"fine-tune {name} {side}px {cut} stages", genome, is_rotated)


def _from_scratch(problem: Problem) -> Iterator[Recipe]:
    training = replace(_MUON, batch_size=8) if problem.dims == 3 else _MUON
    for design, width, side, is_rotated in _FROM_SCRATCH[problem.dims]:
        shrink = 1 if side is None else min(problem.shrinks(), key=lambda each: abs(problem.side(each) - side))
        genome = at_width(NAMED_DESIGNS[design], width, training, replace(problem, shrink=shrink))
        size = "" if side is None else f" {side}px"
        yield _rotated(f"scratch {design}{size} width {width}", genome, is_rotated)


def recipes_for_masks(problem: Problem, patches: int) -> Iterator[Recipe]:
    """List menndl's designs of an encoder and a decoder, at two costs. An epoch has this many patches."""
    backbone = _BACKBONES["resnet18"]
    has_encoder = can_encode(backbone, problem.image_shape)
    family = SegmenterFamily(problem, patches, (1.0,) * problem.dims, backbone if has_encoder else None)
    usual_macs = problem.cost(family.reference()).macs
    for size, share in (("small", 0.25), ("usual", 1.0)):
        for genome in islice(family.designs(share * usual_macs, epochs=1, timed=True), 3 if has_encoder else 2):
            if genome.trunk:
                yield Recipe(f"fine-tune resnet18 u-net {size}", genome)
            else:
                yield Recipe(f"scratch {genome.features[0].settings['block']} u-net {size}", genome)
