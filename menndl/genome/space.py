"""The limits of the search, and the problem that they are applied to."""

import math
from dataclasses import dataclass, fields
from random import Random
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from menndl.genome.expression import to_graph
from menndl.genome.genes import (
    SHORTEST_FOR_SPECTROGRAM,
    SHORTEST_SHRUNK_SIDE,
    STAGE,
    Genome,
    Setting,
    Training,
)
from menndl.genome.layers import GraphBuilder
from menndl.graph.graph import Cost, Graph
from menndl.graph.operations import Shape

Value = TypeVar("Value")
# Sorted, so that a neighbour in the list is a small mutation.
Choices = Annotated[tuple[Value, ...], Field(min_length=1), AfterValidator(lambda values: tuple(sorted(set(values))))]
Share = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]
LayerKinds = Annotated[tuple[str, ...], AfterValidator(lambda kinds: tuple(sorted(set(kinds))))]
# Settings that a genome may leave off, with the value that means so.
IMAGING_OPTIONS: dict[str, Setting] = {
    "flip_vertical": False,
    "quarter_turns": False,
    "rotate": 0.0,
    "zoom": 0.0,
    "brightness": 0.0,
}
OPTIONAL: dict[str, Setting] = {
    **IMAGING_OPTIONS,
    "shrink": 1,
    "dilation": 1,
    "padding": "zeros",
    "mix": 0.0,
    "erase": 0.0,
    "drop_path": 0.0,
    "average": False,
    "anneal": "linear",
    "focus": False,
}
# The defaults of the paper protocol, and of runs of format version 1: single layers, and none of the optional settings.
BASIC_SPACE: dict[str, Any] = {
    "max_convolutions": 12,
    "max_parameters": 30_000_000,
    "layers": ("whiten", "conv", "pool", "norm", "activation", "dropout", "dense", "residual"),
    "channels": (8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512),
    **{name: (off,) for name, off in OPTIONAL.items()},
}
_USUAL_PARAMETERS, _MACS_PER_PARAMETER = 30_000_000, 16
# An image with a shorter side is more likely a few rows of measurements than a picture that can be turned.
_SHORTEST_TURNED_SIDE = 12


class SearchSpace(BaseModel):
    """The `[space]` table of a settings file. A list holds the values that a setting may take."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    min_convolutions: Annotated[int, Field(ge=1, le=100)] = 1
    max_convolutions: PositiveInt | None = None
    max_dense: Annotated[int, Field(ge=0, le=100)] = 2
    max_parameters: PositiveInt | None = None
    max_macs: PositiveInt | None = None
    layers: LayerKinds = (
        "whiten",
        "conv",
        "pool",
        "norm",
        "activation",
        "dropout",
        "dense",
        "residual",
        STAGE,
        "squeeze_excite",
    )

    # In bfloat16 a processor works on 32 channels at a time, and a remainder can double a layer's time.
    channels: Choices[PositiveInt] = (
        8,
        16,
        32,
        64,
        96,
        128,
        160,
        192,
        256,
        320,
        384,
        512,
        640,
        768,
        1024,
        1280,
        1536,
        2048,
    )
    kernel: Choices[Literal[1, 3, 5, 7, 9, 11]] = (1, 3, 5)
    stride: Choices[Literal[1, 2]] = (1, 2)
    patch: Choices[Literal[2, 3, 4]] = (2, 3)
    pooling: Choices[Literal["max", "mean"]] = ("max", "mean")
    norm: Choices[Literal["batch", "layer"]] = ("batch", "layer")
    activation: Choices[Literal["relu", "gelu", "silu"]] = ("relu", "gelu", "silu")
    dropout: Choices[Share] = (0.05, 0.1, 0.2, 0.3, 0.5)
    units: Choices[PositiveInt] = (32, 64, 128, 256, 512)
    span: Choices[PositiveInt] = (1, 2, 3)
    readout: Choices[Literal["max", "mean", "flatten"]] = ("max", "mean", "flatten")
    block: Choices[Literal["plain", "residual", "bottleneck", "inverted"]] = (
        "plain",
        "residual",
        "bottleneck",
        "inverted",
    )
    blocks: Choices[Annotated[int, Field(ge=1, le=200)]] = (1, 2, 3, 4, 6, 8, 12, 16, 24, 36)
    excite: Choices[bool] = (False, True)
    dilation: Choices[Annotated[int, Field(ge=1, le=64)]] = (1, 2, 3, 4)
    padding: Choices[Literal["zeros", "replicate", "circular"]] = ("zeros", "replicate", "circular")
    shrink: Choices[PositiveInt] = (1, 2, 3, 4, 6, 8, 12, 16)

    optimiser: Choices[Literal["sgd", "adamw", "muon"]] = ("sgd", "adamw", "muon")
    learning_rate: Choices[Annotated[Factor, Field(gt=0)]] = (0.25, 0.5, 0.7, 1, 1.4, 2, 3)
    weight_decay: Choices[Factor] = (0, 0.25, 0.5, 1, 2, 4)
    batch_size: Choices[Annotated[int, Field(ge=2)]] = (32, 64, 128, 256, 512)
    label_smoothing: Choices[Share] = (0, 0.05, 0.1, 0.2)
    shift: Choices[Annotated[float, Field(ge=0, le=0.5)]] = (0, 0.04, 0.07, 0.125)
    flip: Choices[bool] = (False, True)
    resize: Choices[bool] = (False, True)
    mix: Choices[Factor] = (0, 0.2, 0.5, 1)
    erase: Choices[Share] = (0, 0.25, 0.4)
    drop_path: Choices[Share] = (0, 0.1, 0.2)
    average: Choices[bool] = (False, True)
    anneal: Choices[Literal["linear", "cosine", "late"]] = ("linear", "cosine", "late")
    focus: Choices[bool] = (False, True)
    flip_vertical: Choices[bool] = (False, True)
    quarter_turns: Choices[bool] = (False, True)
    rotate: Choices[Annotated[float, Field(ge=0, le=180)]] = (0, 10, 30, 180)
    zoom: Choices[Share] = (0, 0.1, 0.2)
    brightness: Choices[Share] = (0, 0.15, 0.3)

    @model_validator(mode="after")
    def _depths_in_order(self) -> Self:
        if self.min_convolutions > (self.max_convolutions or math.inf):
            raise ValueError("min_convolutions is above max_convolutions")
        return self

    def allows(self, kind: str) -> bool:
        return kind == "conv" or kind in self.layers

    def has(self, setting: str) -> bool:
        """Tell whether a setting takes part. An optional one that is held off must not use up random draws."""
        return setting not in OPTIONAL or self.choices(setting) != (OPTIONAL[setting],)

    def is_default(self, setting: str) -> bool:
        return self.choices(setting) == _DEFAULTS.choices(setting)

    def choices(self, setting: str) -> tuple[Any, ...]:
        return getattr(self, setting)

    def nearest(self, setting: str, value: Setting) -> Any:
        choices = self.choices(setting)
        if value in choices:
            return choices[choices.index(value)]
        if isinstance(value, str):
            return choices[0]
        return min(choices, key=lambda choice: abs(choice - value))


_DEFAULTS = SearchSpace()
# A signal can afford long kernels, and shrinking it would lose its high frequencies. 5×5×5 is seldom worth its cost.
_DEFAULTS_BY_DIMS: dict[int, dict[str, tuple[Any, ...]]] = {
    1: {"kernel": (1, 3, 5, 7, 9, 11), "resize": (False,), "shrink": (1,)},
    3: {"kernel": (1, 3)},
}


# The settings of a training that a space has choices for. The others are for fine-tuning alone.
SEARCHED_TRAINING = tuple(each.name for each in fields(Training) if each.name in SearchSpace.model_fields)


def neighbour(setting: str, value: Setting, space: SearchSpace, rng: Random) -> Any:
    """Draw another value of a setting, near this one."""
    choices = space.choices(setting)
    position = choices.index(space.nearest(setting, value))
    reach = len(choices) if isinstance(value, str) else rng.choice((1, 1, 1, 2))
    nearby = [choice for index, choice in enumerate(choices) if 0 < abs(index - position) <= reach]
    return rng.choice(nearby or [value])


@dataclass(frozen=True)
class Problem:
    """The data's shape and the space. `affordable_macs` is the plan's wish, which a valid genome may miss.

    The designs see images that are `shrink` times smaller. A worker has memory for `batch_activations`.
    The images of a problem `of_spectrograms` are made from the data's signals.
    """

    image_shape: Shape
    outputs: int
    space: SearchSpace
    affordable_macs: float = float("inf")
    shrink: int = 1
    batch_activations: float = 4e9
    of_spectrograms: bool = False

    def __post_init__(self) -> None:
        """Adapt the default choices to the input, so that no mutation is spent on those that mean nothing for it."""
        useless: list[str] = []
        if self.dims == 1 or min(self.image_shape[-2:]) < _SHORTEST_TURNED_SIDE:
            useless += IMAGING_OPTIONS
        if self.side(2) < SHORTEST_SHRUNK_SIDE:
            useless.append("shrink")
        adapted = {name: (OPTIONAL[name],) for name in useless} | _DEFAULTS_BY_DIMS.get(self.dims, {})
        if changed := {name: choices for name, choices in adapted.items() if self.space.is_default(name)}:
            object.__setattr__(self, "space", self.space.model_copy(update=changed))

    @property
    def dims(self) -> int:
        return len(self.image_shape) - 1

    @property
    def has_spectrograms(self) -> bool:
        """Whether the examples are signals that are long enough to be seen as spectrograms too."""
        return self.dims == 1 and self.image_shape[1] >= SHORTEST_FOR_SPECTROGRAM

    def side(self, shrink: int) -> int:
        """Give the longer side of the images once they are shrunk."""
        return math.ceil(max(self.image_shape[1:]) / shrink)

    def shrinks(self) -> list[int]:
        """List the allowed factors that leave the images large enough, or else the least."""
        return [each for each in self.space.shrink if self.side(each) >= SHORTEST_SHRUNK_SIDE] or [self.space.shrink[0]]

    @property
    def most_parameters(self) -> float:
        """The user's limit, or else one that grows with the plan, so that no stray dense layer fills the disk."""
        planned = self.affordable_macs / _MACS_PER_PARAMETER if self.affordable_macs < math.inf else 0
        return self.space.max_parameters or max(_USUAL_PARAMETERS, planned)

    def graph(self, genome: Genome) -> Graph:
        return to_graph(genome, self.image_shape, self.outputs)

    def cost(self, genome: Genome) -> Cost:
        return self.graph(genome).cost()


def spectrogram_problem(signal_shape: Shape, outputs: int, space: SearchSpace) -> Problem:
    """Give the problem of networks that see signals as spectrograms, which cannot be mirrored, turned or resized."""
    front_end = GraphBuilder(signal_shape, "zeros", 0.0)
    front_end.add_spectrogram()
    changed: dict[str, Any] = {name: (off,) for name, off in IMAGING_OPTIONS.items()}
    changed |= {"flip": (False,), "resize": (False,)}
    if space.max_macs:
        # The problem's own networks begin after the spectrogram, whose cost counts towards the limit too.
        changed["max_macs"] = max(1, space.max_macs - front_end.finish().cost().macs)
    return Problem(front_end.shape, outputs, space.model_copy(update=changed), of_spectrograms=True)
