"""The plan of a search, as the journal stores it whenever it changes."""

from dataclasses import dataclass, field

from menndl.store.trial import Speed


@dataclass(frozen=True)
class Trainings:
    """The networks to train from scratch. `networks` is an estimate, and `seconds` one's share of a time budget.

    With `finals`, this is the phase that explores, and the last `finals_seconds` belong to that second phase.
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
    finals: "Trainings | None" = None
    finals_seconds: float = 0.0
    team: int = 1


@dataclass(frozen=True)
class TrunkWork:
    """A frozen pass, with the seconds of all its workers, or a fine-tuning of some `epochs`."""

    source: str
    side: int
    seconds: float
    epochs: float | None = None
    team: int = 1


@dataclass(frozen=True)
class Plan:
    """What each arm has been given to do. `speeds` has the reference network's images a second on each kind of device.

    `gains` has each arm's expected fall in the ensemble's validation loss for a minute's work, when last compared.
    """

    workers: int
    speeds: dict[str, float] = field(default_factory=dict)
    from_scratch: Trainings | None = None
    shrink: int = 1
    expected_bytes: int = 0
    # Of the images that backbones are given.
    channels: int = 0
    like_photographs: bool | None = None
    passes: tuple[TrunkWork, ...] = ()
    fine_tuning: TrunkWork | None = None
    gains: dict[str, float] = field(default_factory=dict)
