"""The master's view of teams: whom to call, when to begin, and what the members' replies amount to."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from menndl.errors import warn
from menndl.evolution.policy import Teams
from menndl.evolution.workers import Assignment, Left, Present, Reply, Seat
from menndl.store.trial import Failure, Trial

_REMEDIES = {
    False: "Teams stay within a host from now on. To join hosts, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.",
    True: "Each worker trains alone from now on. Try `menndl doctor`.",
}


@dataclass(eq=False)
class Formation:
    """A team, from its roll call to its end. It begins once the `awaited` are `present`, or else at `begin_by`."""

    assignment: Assignment
    awaited: set[int]
    one_host: bool
    begin_by: float
    present: dict[int, Present] = field(default_factory=dict)
    began_at: float | None = None
    replies: dict[int, Reply] = field(default_factory=dict)
    _give_up: float = math.inf

    @property
    def members(self) -> list[int]:
        """The slots that are present. The first is the leader."""
        return sorted(self.present)

    def is_ready(self, now: float) -> bool:
        return self.began_at is None and (not self.awaited or (bool(self.present) and now >= self.begin_by))

    def begin(self, now: float, time_left: float | None, hang_seconds: float) -> Iterator[tuple[int, Assignment]]:
        self.began_at, slots, gpus = now, self.members, {each.gpu for each in self.present.values()}
        # NCCL refuses two members on one GPU.
        own_gpus = "" not in gpus and len(gpus) == len(slots)
        # Members must give up on one another before any of them is taken to hang.
        patience = min(Teams.PATIENCE, hang_seconds / 2)
        for rank, slot in enumerate(slots):
            seat = Seat(self.present[slots[0]].address, rank, len(slots), patience, own_gpus) if slots[1:] else None
            yield slot, replace(self.assignment, time_left=time_left, seat=seat)

    def note(self, slot: int, reply: Reply, now: float) -> None:
        is_only_helper = self.assignment.candidate.genome.is_frozen and slot != min(self.present)
        self.replies[slot] = reply
        if reply != Left() and not is_only_helper:
            self._give_up = min(self._give_up, now + Teams.SECONDS_TO_DISBAND)

    def is_over(self, now: float) -> bool:
        return self.began_at is not None and (now >= self._give_up or len(self.replies) == len(self.present))

    def trial(self, now: float, host: str) -> Trial:
        """Give the team's one result. `host` is the leader's."""
        assert self.began_at is not None
        if trials := [each for each in self.replies.values() if isinstance(each, Trial)]:
            return replace(min(trials, key=_precedence), workers=len(self.present))
        cause = next(each.cause for each in self.replies.values() if isinstance(each, Left) and each.cause)
        failure = Failure(f"its team broke up: {cause}", blame="team")
        return Trial(self.assignment.candidate.id, host, "", now - self.began_at, failure, workers=len(self.present))


def _precedence(trial: Trial) -> int:
    """Put a success first, and then what is wrong with the network, before the faults of single workers."""
    return 1 + (trial.outcome.blame != "candidate") if isinstance(trial.outcome, Failure) else 0


class Roster:
    """The teams of a job. Slots that are `left_behind` were given up by theirs, whatever they reply next."""

    def __init__(self, host_of: Callable[[int], str]) -> None:
        self.teams: list[Formation] = []
        self.team_of: dict[int, Formation] = {}
        self.left_behind: set[int] = set()
        # These count teams on one host under True, and those on several under False.
        self._called, self._unable, self._ruled_out = Counter[bool](), Counter[bool](), set[bool]()
        self._host_of = host_of

    def eligible(self, first: int, slots: Iterable[int]) -> list[int]:
        """List the slots that could join the first: those on its host, and then whole hosts, the fullest first."""
        by_host: dict[str, list[int]] = {self._host_of(first): [first]}
        for slot in () if True in self._ruled_out else sorted(slots):
            if slot != first and slot not in self.team_of and slot not in self.left_behind:
                by_host.setdefault(self._host_of(slot), []).append(slot)
        own, *others = by_host.values()
        return own if self._ruled_out else own + [slot for host in sorted(others, key=len)[::-1] for slot in host]

    def call(self, assignment: Assignment, slots: Collection[int], begin_by: float) -> Formation:
        team = Formation(assignment, set(slots), len(set(map(self._host_of, slots))) == 1, begin_by)
        self.teams.append(team)
        self.team_of |= dict.fromkeys(slots, team)
        self._called[team.one_host] += 1
        return team

    def dismiss(self, team: Formation) -> None:
        self.teams.remove(team)
        for slot in team.present:
            del self.team_of[slot]
        self.left_behind |= team.present.keys() - team.replies.keys()

    def note_unable(self, team: Formation, cause: str) -> None:
        """Note a team whose members never reached one another. Its kind is ruled out if that happens to most."""
        self._unable[kind := team.one_host] += 1
        if kind not in self._ruled_out and self._unable[kind] >= max(2, self._called[kind] / 2):
            self._ruled_out.add(kind)
            warn(f"Workers cannot form teams: {cause}. {_REMEDIES[kind]}")
