"""Fresh trainings of one stored network's genome, as a source of candidates."""

from collections import deque
from random import Random

from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.run import network_id
from menndl.trial import Candidate, Failure, Schedule, Trial


class Retraining:
    def __init__(self, settings: Settings, history: History, original: str, missing: int) -> None:
        self._settings, self._missing = settings, missing
        self._original, success = next(pair for pair in history.trained() if pair[0].id == original)
        self._steps = success.cumulative_steps
        self._number = history.next_number()
        self._unfinished = deque(each for each in history.unfinished("retrain") if each.parents == (original,))

    def ask(self, time_left: float | None) -> Candidate | None:
        if self._missing <= 0:
            return None
        self._missing -= 1
        if self._unfinished:
            return self._unfinished.popleft()
        copy_id = network_id(self._settings, self._number)
        seed = Random(f"{self._settings.seed}/copy/{self._number}").getrandbits(31)
        self._number += 1
        original = self._original
        return Candidate(
            copy_id, "retrain", original.genome, seed, Schedule(self._steps), copy_id, parents=(original.id,)
        )

    def tell(self, trial: Trial) -> None:
        self._missing += isinstance(trial.outcome, Failure)
