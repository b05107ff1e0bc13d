"""The plan of a search, as the journal stores it whenever it changes."""

from dataclasses import dataclass, field

from menndl.store.trial import Speed


@dataclass(frozen=True)
class Trainings:
    """The networks to train from scratch. `networks` is an estimate, and `seconds` one's share of a time budget.

    Each network has a `team` of this many workers.
    """

    networks: int
    population: int
    macs: float
    largest_macs: float
    epochs: float
    images: int
    seconds: float | None = None
    scoring_seconds: float = 0.0
    speed: Speed | None = None
    team: int = 1
    # Only runs of earlier releases have a second phase, to which their last seconds went.
    finals: "Trainings | None" = None
    finals_seconds: float = 0.0


@dataclass(frozen=True)
class TrunkWork:
    """A frozen pass, with the seconds of all its workers, or a fine-tuning of some `epochs`."""

    source: str
    side: int
    seconds: float
    epochs: float | None = None
    team: int = 1


@dataclass(frozen=True)
class Rung:
    """One rung of a timed search: its `number` from 1, of how many, its length, and each arm's share of it."""

    number: int
    of: int
    seconds: float
    shares: dict[str, float]


@dataclass(frozen=True)
class Plan:
    """What each arm has been given to do. `speeds` has the reference network's images a second, by kind of device."""

    workers: int
    speeds: dict[str, float] = field(default_factory=dict)
    from_scratch: Trainings | None = None
    shrink: int = 1
    expected_bytes: int = 0
    # Of the images that backbones are given.
    channels: int = 0
    passes: tuple[TrunkWork, ...] = ()
    fine_tuning: TrunkWork | None = None
    rungs: tuple[Rung, ...] = ()
    # Only runs of earlier releases have these: a guess about the images, and the gain that each arm was forecast.
    like_photographs: bool | None = None
    gains: dict[str, float] = field(default_factory=dict)
