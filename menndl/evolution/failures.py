"""Retire slots that keep failing, and stop a job in which nothing can train before it spends its budget on that."""

from collections import Counter, defaultdict

from menndl.errors import MenndlError
from menndl.trial import Failure, Trial

_FAILURES_TO_RETIRE = 5
_FEWEST_TO_GIVE_UP = 10


class FailureWatch:
    def __init__(self, slots: int) -> None:
        self._working = slots
        self._by_slot: dict[int, list[str]] = defaultdict(list)
        # Kept apart from the slots' own, so that one broken GPU, which fails quickly, cannot end a healthy job.
        self._by_candidates: list[str] = []

    def retires(self, slot: int, trial: Trial) -> bool:
        """Raises if the job should end."""
        if not isinstance(failure := trial.outcome, Failure):
            self._by_slot.pop(slot, None)
            self._by_candidates.clear()
            return False
        causes = self._by_candidates if failure.blame == "candidate" else self._by_slot[slot]
        causes.append(failure.cause)
        if failure.blame == "candidate" or self._working == 1:
            # Failures report sooner than successes, so allow for a few from every worker.
            if len(causes) >= max(_FEWEST_TO_GIVE_UP, 3 * self._working):
                raise _giving_up(causes)
            return False
        retired = failure.blame == "rank" or len(causes) >= _FAILURES_TO_RETIRE
        self._working -= retired
        return retired


def _giving_up(causes: list[str]) -> MenndlError:
    cause, _ = Counter(causes).most_common(1)[0]
    return MenndlError(
        f"Stopped after {len(causes)} failed trainings in a row. The commonest cause: {cause}. "
        "`menndl status --json` has the tracebacks."
    )
