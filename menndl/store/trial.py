"""What to train, and what came of it."""

from dataclasses import dataclass, replace
from typing import Literal

from ensemble.pool import if_accuracy
from menndl.genome.genes import Genome, Training, Trunk
from menndl.graph.graph import Cost

Role = Literal["search", "retrain"]


@dataclass(frozen=True)
class Rung:
    """A share of the schedule at which a training is scored, and stopped if that is below the threshold `bar`."""

    progress: float
    bar: float | None


@dataclass(frozen=True)
class Schedule:
    """A training's length. The learning rate anneals over the steps or the seconds, whichever run out first.

    The network may average its predictions over `most_views` mirror images.
    """

    steps: int
    seconds: float | None = None
    rungs: tuple[Rung, ...] = ()
    most_views: int = 1


@dataclass(frozen=True)
class Start:
    """The stored network whose weights a training begins with, and the steps that they have been trained for.

    `learning_rate` multiplies the genome's, and `resize` can turn the genome's off. Neither is passed on to copies.
    """

    network: str
    layer_map: dict[int, int]
    steps: int
    learning_rate: float = 1.0
    resize: bool = True


@dataclass(frozen=True)
class Candidate:
    """A network to train. `training_id` names its lineage: the network in which its weights began from scratch."""

    id: str
    role: Role
    genome: Genome
    seed: int
    schedule: Schedule
    training_id: str
    start: Start | None = None
    generation: int = 0
    parents: tuple[str, ...] = ()
    finalist: bool = False
    # Its share of the time on a worker of the usual speed. A longer search plans longer trainings.
    planned_seconds: float | None = None
    # Once it has been scored, it learns from the validation images too.
    refit: bool = False

    @property
    def training(self) -> Training:
        """The genome's training settings, as its start adjusts them."""
        own, start = self.genome.training, self.start
        if start is None:
            return own
        return replace(own, learning_rate=start.learning_rate * own.learning_rate, resize=start.resize and own.resize)


@dataclass(frozen=True)
class Outline:
    """As much of a candidate as counting and pooling need."""

    id: str
    role: Role
    start: Start | None = None
    generation: int = 0
    parents: tuple[str, ...] = ()


@dataclass(frozen=True)
class Success:
    """A trained network's scores. `digest`, a hash of its validation logits, identifies it across runs."""

    fitness: float
    # The score that `score_name` names. The journal has always had it under this key.
    validation_accuracy: float
    cumulative_steps: int
    cost: Cost
    digest: str
    rung_scores: tuple[float, ...] = ()
    stopped_early: bool = False
    # The calibrated validation loss, and the seconds to predict one image, where the settings ask for them.
    loss: float | None = None
    latency: float | None = None
    # Whether it has logits for every labelled image, each from a fit without that image. `loss` is then theirs.
    out_of_fold: bool = False
    pretrained: bool = False
    score_name: str = "accuracy"

    @property
    def score(self) -> float:
        return self.validation_accuracy

    @property
    def accuracy(self) -> float | None:
        return if_accuracy(self.score_name, self.score)

    @property
    def price(self) -> float:
        """The cost that is traded off against fitness: the latency if it was measured, or else the multiply-adds."""
        return self.latency or self.cost.macs


@dataclass(frozen=True)
class Failure:
    """Why a training failed. `blame` is on the candidate alone, its worker, an unusable GPU, or a lost rank."""

    cause: str
    traceback: str = ""
    blame: Literal["candidate", "worker", "device", "rank"] = "worker"


@dataclass(frozen=True)
class Trial:
    """The result of a candidate. `file_bytes` is the size of the network's file, or 0 if that is not known."""

    id: str
    host: str
    device: str
    seconds: float
    outcome: Success | Failure
    file_bytes: int = 0


@dataclass(frozen=True)
class BackboneScores:
    """How a frozen backbone did on a sample: its seconds for one image, and each readout's loss on each image."""

    trunk: Trunk
    seconds_per_image: float
    losses: dict[Trunk, tuple[float, ...]]


@dataclass(frozen=True)
class Speed:
    """What training on one image costs a worker."""

    overhead_seconds: float
    seconds_per_mac: float

    @classmethod
    def through(cls, small: tuple[float, float], large: tuple[float, float]) -> "Speed":
        """Fit a straight line through two networks' multiply-adds and seconds."""
        (small_macs, small_seconds), (large_macs, large_seconds) = small, large
        proportional = large_seconds / large_macs
        slope = (large_seconds - small_seconds) / (large_macs - small_macs) if large_macs > small_macs else proportional
        # Noise, or a GPU that waits on kernel launches, can flatten the line to nothing.
        slope = min(max(slope, proportional / 10), proportional)
        return cls(large_seconds - slope * large_macs, slope)

    def seconds(self, macs: float) -> float:
        return self.overhead_seconds + self.seconds_per_mac * macs

    def macs(self, seconds: float) -> float:
        return (seconds - self.overhead_seconds) / self.seconds_per_mac
