"""The genome and its JSON form."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import TypeAdapter

Setting = bool | int | float | str
Family = Literal["cnn", "head", "fine-tune", "simple", "encoder-decoder"]
# The trunks that have no pretrained weights.
RANDOM_FILTERS, SIMPLE = "random-filters", "simple-model"
SHORTEST_RESIZED_SIDE, SHORTEST_SHRUNK_SIDE = 14, 24
SPECTROGRAM_SIDE = 64
# A shorter signal would hardly fill two of a spectrogram's frames.
SHORTEST_FOR_SPECTROGRAM = 512
STAGE, MAP = "block_stage", "map"
_CONVOLUTIONS_IN_BLOCK = {"plain": 1, "residual": 2, "bottleneck": 3, "inverted": 3}


@dataclass(frozen=True)
class Gene:
    """One layer, or one stage of blocks. Its id is unique in its genome, and survives mutation."""

    id: int
    kind: str
    settings: dict[str, Setting]

    @property
    def convolutions(self) -> int:
        if self.kind == STAGE:
            return int(self.settings["blocks"]) * _CONVOLUTIONS_IN_BLOCK[str(self.settings["block"])]
        return int(self.settings.get("encoder", self.kind == "conv")) + int(self.settings.get("decoder", 0))

    def having(self, **settings: Setting) -> "Gene":
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class Training:
    """The settings of a training. `learning_rate` and `weight_decay` multiply the optimiser's usual values."""

    optimiser: str
    learning_rate: float
    weight_decay: float
    batch_size: int
    label_smoothing: float
    shift: float
    flip: bool
    resize: bool = False
    mix: float = 0.0
    erase: float = 0.0
    drop_path: float = 0.0
    average: bool = False
    anneal: str = "linear"
    focus: bool = False
    flip_vertical: bool = False
    quarter_turns: bool = False
    rotate: float = 0.0
    zoom: float = 0.0
    brightness: float = 0.0
    # In fine-tuning, the first layer's learning rate as a share of the last pretrained one's.
    layer_decay: float = 1.0
    # In segmentation: the patches' side over the usual, the share that lies on the foreground, and Dice's weight.
    patch_side: float = 1.0
    foreground: float = 0.0
    dice: float = 0.0


@dataclass(frozen=True)
class Trunk:
    """The first `cut` stages of a pretrained network, of which the first `frozen` keep their weights.

    It sees images at the area of a square of `side` pixels. Its output is averaged in `grid` by `grid` cells.
    If it is frozen whole, its head is a ridge regression with a Gaussian kernel of this `bandwidth`.
    It may be a bank of `side` random filters instead. A simple model's is the input, `side` times smaller.
    """

    source: str
    architecture: str
    side: int
    cut: int
    frozen: int
    grid: int = 1
    bandwidth: float = 1.0
    # Whether depthwise convolutions keep their weights too. They have few, whose gradients take half a CPU's step.
    fixed_depthwise: bool = False
    # Whether a head also gets the mean of every earlier stage, which has the textures that later ones forget.
    every_stage: bool = False
    # A fine-tune's outputs are multiplied by this, so that its classifier learns as much more slowly.
    output_scale: float = 1.0

    @property
    def is_frozen(self) -> bool:
        return self.frozen >= self.cut

    @property
    def readout(self) -> tuple[int, bool, bool]:
        """What kind of features it gives, whatever its backbone and size."""
        return self.cut, self.grid > 1, self.every_stage

    @property
    def is_pretrained(self) -> bool:
        return self.architecture not in (RANDOM_FILTERS, SIMPLE)


@dataclass(frozen=True)
class Genome:
    """Layers on images, a readout to one vector, layers on that vector, and an implied classifier.

    The images are first made `shrink` times smaller. A `trunk` takes the place of the layers on images and the readout.
    With the readout `map`, the layers are the levels of an encoder and a decoder. Its `family` decides how it is bred
    and trained.
    """

    features: tuple[Gene, ...]
    readout: str
    head: tuple[Gene, ...]
    training: Training
    padding: str = "zeros"
    shrink: int = 1
    trunk: Trunk | None = None
    family: Family = "cnn"
    # Whether a network from scratch sees a signal as its spectrogram. A pretrained trunk always does.
    spectrogram: bool = False

    def __post_init__(self) -> None:
        if self.readout == MAP:
            object.__setattr__(self, "family", "encoder-decoder")
        elif self.trunk:
            family = "head" if self.trunk.is_frozen else "fine-tune"
            object.__setattr__(self, "family", "simple" if self.trunk.architecture == SIMPLE else family)

    @property
    def genes(self) -> tuple[Gene, ...]:
        return self.features + self.head

    @property
    def convolutions(self) -> int:
        return sum(gene.convolutions for gene in self.features)

    @property
    def is_frozen(self) -> bool:
        """Whether it is a simple model or a head on a frozen trunk, which are fitted in closed form."""
        return self.family in ("head", "simple")

    @property
    def depth(self) -> int:
        """Trained layers, the classifier included."""
        return self.convolutions + self.count("dense") + 1

    def count(self, kind: str) -> int:
        return sum(gene.kind == kind for gene in self.genes)

    def next_id(self) -> int:
        return max((gene.id for gene in self.genes), default=-1) + 1

    def with_gene(self, new: Gene) -> "Genome":
        features, head = (
            tuple(new if gene.id == new.id else gene for gene in section) for section in (self.features, self.head)
        )
        return replace(self, features=features, head=head)

    def without(self, *unwanted: Gene) -> "Genome":
        features, head = (
            tuple(gene for gene in section if gene not in unwanted) for section in (self.features, self.head)
        )
        return replace(self, features=features, head=head)

    def to_json(self) -> str:
        return _CODEC.dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str) -> "Genome":
        return _CODEC.validate_json(text)


_CODEC = TypeAdapter(Genome)
