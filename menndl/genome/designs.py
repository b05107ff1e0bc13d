"""Known good ways to build a small CNN, scaled to any image size and cost. They are ordinary points of the space."""

import math
from dataclasses import dataclass, replace

from menndl.genome.genes import STAGE, Gene, Genome, Setting, Training
from menndl.genome.repair import repair, within_limits
from menndl.genome.space import Problem

_WIDTHS = (8, 13, 16, 25, 32, 40, 48, 56, 64, 80, 96, 112, 128)
# By the number of spatial axes.
_FINAL_SIDES, _KERNELS = {1: 8, 2: 4, 3: 4}, {1: 7, 2: 3, 3: 3}
# Whitening more channels than this amplifies their noise, and makes the next layer very costly.
_MOST_WHITENED_CHANNELS = 8
_MANY_IMAGES = 10_000
# A short training has smaller batches, down to those of the suite's table, so as to take this many steps.
_SMALLEST_BATCH, _FEWEST_STEPS_OF_A_BATCH = 32, 300
# Muon moves a filter equally far in every step, so its best rate falls with the square root of their number.
STEPS_AT_USUAL_RATE = 800
# On few examples, twice the usual rate had the least held-out loss in 7 of 11 trials. See results/search.md.
_HIGHEST_RATE = 2.0
# Shifts slow a network's learning, and pay that back only in a long training. A shorter one needs steps instead.
_SHIFT, _FEWEST_EPOCHS_WITH_SHIFTS, _MOST_EPOCHS_RESIZED = 0.07, 6, 10
_FEWEST_EPOCHS_WITH_FOCUS = 4
# In a few hundred steps, rotation and zoom cost accuracy.
_FEWEST_EPOCHS_WITH_WARPS, _FEWEST_STEPS_WITH_WARPS = 15, 1000

Layer = tuple[str, dict[str, Setting]]


@dataclass(frozen=True)
class Design:
    """Three stages of convolutions, by relative width. A stage's first convolution is followed by a halving.

    `coarse` leaves the first halving to the whitening layer, which is cheaper and loses fine detail. With a
    `block`, the later stages are that many blocks of its type.
    """

    stages: tuple[tuple[float, ...], ...]
    readout: str = "max"
    activation: str = "relu"
    residual: bool = False
    coarse: bool = False
    block: str | None = None


DESIGNS = (
    Design(((1, 1), (2, 2), (3, 3))),
    Design(((1,), (2, 2), (4, 4)), activation="gelu"),
    Design(((0.5, 1), (2, 2), (4, 4)), readout="mean"),
    Design(((0.5, 1), (2, 2, 2), (2,)), readout="flatten", residual=True),
    Design(((1, 1), (1.5, 1.5), (3, 3, 3)), activation="silu", residual=True, coarse=True),
    Design(((1,), (2,), (4, 4)), readout="flatten"),
    Design(((1,), (2,), (4,)), block="residual"),
    Design(((1,), (2, 2), (3, 3)), activation="silu", block="inverted"),
    Design(((1,), (4, 4), (8, 8)), block="bottleneck"),
)


NAMED_DESIGNS = {"plain": DESIGNS[0], "flat": DESIGNS[5], "residual": DESIGNS[6]}


def designs_for(problem: Problem, first: tuple[str, ...] = ()) -> list[Design]:
    """List the designs in the order in which they are tried, from those that are named `first`.

    A spectrum's meaning lies in where its peaks are, which global pooling throws away. So for signals the flat readout
    comes early in any case.
    """
    names = (*first, "plain", "flat") if problem.dims == 1 else first
    return list(dict.fromkeys([*(NAMED_DESIGNS[name] for name in names), *DESIGNS]))


def usual_training(images: int, batch_size: int | None = None) -> Training:
    batch_size = batch_size or (128 if images >= _MANY_IMAGES else 64 if images >= 1000 else 32)
    return Training("muon", 1.0, 1.0, batch_size, label_smoothing=0.1, shift=0.0, flip=True, resize=False)


def training_for(
    images: int, epochs: float, timed: bool, augmented: bool, shifts: bool, batch_size: int | None = None
) -> Training:
    """Adapt the usual recipe to a training's length. Without augmentation, a high rate guards against overfitting."""
    usual = usual_training(images, batch_size)
    while timed and not batch_size and usual.batch_size > _SMALLEST_BATCH:
        if epochs * images >= _FEWEST_STEPS_OF_A_BATCH * usual.batch_size:
            break
        usual = replace(usual, batch_size=usual.batch_size // 2)
    steps, shifted = epochs * images / usual.batch_size, augmented and shifts and epochs >= _FEWEST_EPOCHS_WITH_SHIFTS
    rate_for_steps = min(1, math.sqrt(STEPS_AT_USUAL_RATE / steps))
    scarcity = max(1, _MANY_IMAGES / images)
    return replace(
        usual,
        learning_rate=min(_HIGHEST_RATE, scarcity * rate_for_steps) if augmented else 1,
        shift=_SHIFT * shifted,
        # Smaller images buy more steps only when the clock ends a training.
        resize=timed and epochs < _MOST_EPOCHS_RESIZED * (1 + shifted),
        focus=augmented and images >= _MANY_IMAGES and epochs >= _FEWEST_EPOCHS_WITH_FOCUS,
    )


def with_imaging_augmentation(training: Training, images: int, epochs: float, founder: int) -> Training:
    """Have flips and turns tested, in the recipe of the founder with this number.

    In a long training on few images, every second founder also rotates, zooms and brightens, for validation to judge.
    """
    training = replace(training, flip_vertical=True, quarter_turns=True)
    long = epochs >= _FEWEST_EPOCHS_WITH_WARPS and epochs * images / training.batch_size >= _FEWEST_STEPS_WITH_WARPS
    warps = long and founder % 2 and training.shift and images < _MANY_IMAGES
    return replace(training, rotate=10, zoom=0.1, brightness=0.15) if warps else training


def reference_width(problem: Problem) -> int:
    """Give the usual width, or half of it for volumes, and for tiny images, which are seldom halved and cost more."""
    return 32 if max(problem.image_shape[1:]) > 22 and problem.dims < 3 else 16


def at_cost(design: Design, macs: float, training: Training, problem: Problem) -> Genome:
    """Scale a design to the allowed width whose multiply-adds are nearest to `macs`."""
    widths = [at_width(design, width, training, problem) for width in _WIDTHS]
    allowed = [genome for genome in widths if within_limits(problem.cost(genome), problem)]
    # Repair narrows the costliest layers first, so under a tight limit a wider design keeps more of its cheap ones.
    allowed = allowed or [repair(genome, problem) for genome in widths]
    return repair(min(allowed, key=lambda genome: abs(math.log(problem.cost(genome).macs / macs))), problem)


def at_width(design: Design, width: int, training: Training, problem: Problem) -> Genome:
    """Build a design within the space's choices, but not yet within its limits on cost."""
    layers = _features(design, width, problem)
    features = tuple(Gene(position, kind, settings) for position, (kind, settings) in enumerate(layers))
    # A signal's class lies more often in how much of it has some pattern than in whether any of it has.
    readout = (
        {"max": "mean", "mean": "max"}.get(design.readout, design.readout) if problem.dims == 1 else design.readout
    )
    head = (Gene(len(features), "dropout", {"dropout": 0.2}),) if design.readout == "flatten" else ()
    unlimited = problem.space.model_copy(update={"max_macs": None, "max_parameters": math.inf})
    # Few signals mean the same when they run backwards.
    training = replace(training, flip=training.flip and problem.dims > 1)
    genome = Genome(features, readout, head, training, shrink=problem.shrink)
    return repair(genome, replace(problem, space=unlimited, affordable_macs=math.inf))


def _features(design: Design, width: int, problem: Problem) -> list[Layer]:
    halvings = max(0, round(math.log2(problem.side(problem.shrink) / _FINAL_SIDES[problem.dims])))
    usual_kernel = _KERNELS[problem.dims]
    activation: Layer = ("activation", {"activation": design.activation})

    def block(channels: int, stride: int = 1, pool: bool = False, kernel: int = usual_kernel) -> list[Layer]:
        # Pooling first leaves a quarter as much to normalise.
        pooling: list[Layer] = [("pool", {"pooling": "max"})] if pool else []
        convolution: Layer = ("conv", {"channels": channels, "kernel": kernel, "stride": stride})
        return [convolution, *pooling, ("norm", {"norm": "batch"}), activation]

    # A volume's first layers would take nearly all of its cost at full size.
    strided_stem = halvings > 3 or (design.coarse and halvings == 3) or (problem.dims == 3 and halvings > 1)
    halvings -= strided_stem
    layers: list[Layer] = [("whiten", {"patch": 2, "stride": 1 + strided_stem}), activation]
    if problem.image_shape[0] > _MOST_WHITENED_CHANNELS:
        layers = block(width, pool=strided_stem, kernel=1)
    elif problem.dims == 1:
        layers = block(width // 2, pool=strided_stem)
    for _ in range(halvings - 3):
        # Along one axis pooling costs little more than a stride, and it does not skip over narrow peaks.
        layers += block(width, pool=True) if problem.dims == 1 else block(width, stride=2)
    for stage, (first, *rest) in enumerate(design.stages):
        if design.block and stage:
            shape = {
                "blocks": 1 + len(rest),
                "channels": round(first * width),
                "kernel": usual_kernel,
                "stride": 1 + (halvings >= 3 - stage),
            }
            layers.append(
                (
                    STAGE,
                    {
                        "block": design.block,
                        "activation": design.activation,
                        "excite": design.block == "inverted",
                        **shape,
                    },
                )
            )
            continue
        layers += block(round(first * width), pool=halvings >= 3 - stage)
        if design.residual and len(rest) > 1:
            layers.append(("residual", {"span": len(rest)}))
        for relative in rest:
            layers += block(round(relative * width))
    return layers
