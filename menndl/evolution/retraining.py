"""Train a search's winner again, with new seeds."""

from collections import deque
from random import Random

from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.run import network_id
from menndl.store.trial import Candidate, Failure, Schedule, Trial


class Retraining:
    """Propose fresh trainings of one stored network's genome, for as many steps as it had in all."""

    def __init__(self, settings: Settings, history: History, original: str, missing: int) -> None:
        self._settings, self._missing = settings, missing
        self._original, self._genome = original, history.genome_from_scratch(original, settings)
        self._steps = next(success for each, success in history.trained() if each.id == original).cumulative_steps
        self._number = history.next_number()
        self._unfinished = deque(each for each in history.unfinished("retrain") if each.parents == (original,))

    def ask(self, time_left: float | None, slot: int = 0, free: object = None) -> Candidate | None:
        if self._missing <= 0:
            return None
        self._missing -= 1
        if self._unfinished:
            return self._unfinished.popleft()
        copy_id = network_id(self._settings, self._number)
        seed = Random(f"{self._settings.seed}/copy/{self._number}").getrandbits(31)
        self._number += 1
        return Candidate(
            copy_id, "retrain", self._genome, seed, Schedule(self._steps), copy_id, parents=(self._original,)
        )

    def workers_for(self, candidate: Candidate) -> int:
        return 1

    def kept_back_from(self, candidate: Candidate) -> float:
        return 0.0

    def tell(self, trial: Trial, slot: int = 0) -> None:
        self._missing += isinstance(trial.outcome, Failure)
