"""A heat: several networks begin the same long training, and those that lead go on with the workers of the rest."""

from dataclasses import dataclass, field

from menndl.evolution.policy import Teams
from menndl.store.trial import MORE_TRAINING, Candidate, Success, Trial


@dataclass
class Heat:
    """The entrants that have been `started` and are `running`, and how many `survivors` have gone on."""

    started: int = 0
    survivors: int = 0
    running: set[str] = field(default_factory=set)
    _results: dict[str, tuple[Candidate, Success]] = field(default_factory=dict)
    _left_at_end: float | None = None

    def born(self, candidate: Candidate) -> None:
        if candidate.schedule.until < 1:
            self.started += 1
            self.running.add(candidate.id)
        elif candidate.start and self._results.pop(candidate.start.network, None):
            self.survivors += 1

    def learn(self, candidate: Candidate, trial: Trial) -> None:
        if candidate.id in self.running:
            self.running.remove(candidate.id)
            if isinstance(success := trial.outcome, Success):
                self._results[trial.id] = candidate, success
        elif candidate.arm == MORE_TRAINING and isinstance(trial.outcome, Success):
            # A run that is extended has a new heat.
            vars(self).update(vars(Heat()))
        elif candidate.arm == MORE_TRAINING:
            self.survivors = max(0, self.survivors - 1)

    def is_open(self, entrants: int) -> bool:
        """Tell whether a heat of this many entrants has room for another."""
        return self.started < entrants and not (self._results or self.survivors)

    def is_awaited(self, time_left: float) -> bool:
        """Tell whether a free worker should wait for the rest of the heat. It does not wait long for a straggler."""
        if not (self.running and self._results) or self.survivors:
            return False
        self._left_at_end = self._left_at_end or time_left
        return time_left > (1 - Teams.SOON / 2) * self._left_at_end

    def leader(self) -> tuple[Candidate, Success] | None:
        """Give the best entrant that has not gone on."""
        return min(self._results.values(), key=lambda each: (each[1].comparable_loss, each[0].id), default=None)
