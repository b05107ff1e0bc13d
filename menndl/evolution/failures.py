"""Stop a job in which nothing can train, before it spends its budget on that."""

from collections import Counter

from menndl.errors import MenndlError
from menndl.trial import Failure, Trial

_FEWEST_TO_GIVE_UP = 10


class FailureStreak:
    def __init__(self, workers: int) -> None:
        # Failures report sooner than successes, so allow for a few from every worker.
        self._limit = max(_FEWEST_TO_GIVE_UP, 3 * workers)
        self._causes: list[str] = []

    def observe(self, trial: Trial) -> None:
        if not isinstance(trial.outcome, Failure):
            self._causes.clear()
            return
        self._causes.append(trial.outcome.cause)
        if len(self._causes) >= self._limit:
            cause, _ = Counter(self._causes).most_common(1)[0]
            raise MenndlError(
                f"Stopped after {len(self._causes)} failed trainings in a row. The commonest cause: {cause}. "
                "`menndl status --json` has the tracebacks."
            )
