"""Evolve the networks on pretrained trunks for their share of a search, and then hand the workers on."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

from menndl.evolution.search import Search
from menndl.evolution.transfer_plan import TransferPlan, whole_of
from menndl.genome.interface import Genome, TransferFamily
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.run import network_id
from menndl.store.trial import Candidate, Schedule, Success, Trial

_ATTEMPTS, _TOURNAMENT_SIZE, _REMEMBERED = 20, 3, 16
# Heads on features that are there take a second, and soon have nothing new to try.
_FEWEST_HEAD_CHILDREN, _MOST_HEAD_CHILDREN = 2, 32
# A pass may outlast the share of pretrained networks by this factor, and a child may cost this many times its founder.
_MOST_OVERRUN, _MOST_MACS_OVER_PLANNED = 1.3, 2.5
_MOST_EPOCHS_OVER_PLANNED = 3


class TransferSearch:
    """Propose the plan's founders, and then their children, until the time or the `most` networks are used.

    `reserved` is the time at the end of the search that belongs to networks from scratch.
    """

    def __init__(
        self,
        settings: Settings,
        family: TransferFamily,
        plan: TransferPlan,
        history: History,
        numbers: Iterator[int],
        workers: int,
        most: float,
        reserved: float,
        refits: bool,
    ) -> None:
        self._settings, self._family, self._plan, self._numbers = settings, family, plan, numbers
        self._workers, self._most, self._reserved, self._refits = workers, most, reserved, refits
        self._unfinished = deque(each for each in history.unfinished("search") if each.genome.trunk)
        self._founders = deque((*plan.heads, *plan.fine_tunings))
        self._in_training: dict[str, Candidate] = {}
        self._tried, self._passes = set[Genome](), set[object]()
        # The losses of heads are out of fold, and do not compare with those of fine-tuned networks.
        self._best: dict[bool, list[tuple[float, str, Genome]]] = {True: [], False: []}
        self._head_children = self._tunings = self.started = 0
        self.share = plan.share
        for candidate in history.candidates.values():
            if candidate.role == "search" and candidate.genome.trunk:
                self._born(candidate)
                if candidate.id in history.trials:
                    self.started += 1
                    self.tell(history.trials[candidate.id])

    def owns(self, trial: Trial) -> bool:
        return trial.id in self._in_training

    def ask(self, time_left: float | None) -> Candidate | None:
        if time_left is not None and time_left <= 0:
            return None
        if self._unfinished:
            candidate = self._unfinished.popleft()
        elif self.started < self._most and (found := self._next(time_left)):
            self._born(candidate := self._candidate(*found, time_left))
        else:
            return None
        self.started += 1
        return candidate

    def tell(self, trial: Trial) -> None:
        genome = self._in_training.pop(trial.id).genome
        if not isinstance(success := trial.outcome, Success):
            self.started -= 1
            return
        best = self._best[genome.is_frozen]
        best.append((success.loss or 0.0, trial.id, genome))
        best.sort(key=lambda each: each[:2])
        del best[_REMEMBERED:]

    def _born(self, candidate: Candidate) -> None:
        genome = candidate.genome
        assert genome.trunk
        self._in_training[candidate.id] = candidate
        self._tried.add(genome)
        self._passes |= {whole_of(genome.trunk)} if genome.is_frozen else set()
        self._head_children += genome.is_frozen and bool(candidate.parents)
        self._tunings += not genome.is_frozen

    def _next(self, time_left: float | None) -> tuple[Genome, tuple[str, ...]] | None:
        while self._founders:
            if self._is_worth_starting(genome := self._founders.popleft(), time_left, self._workers):
                return genome, ()
        rng = Random(f"{self._settings.seed}/pretrained/{len(self._tried)}")
        head_children = min(_FEWEST_HEAD_CHILDREN + self._tunings, _MOST_HEAD_CHILDREN)
        for frozen in (True, False)[self._head_children >= head_children :]:
            # Until a fine-tuning has reported, the founders are the parents.
            parents = self._best[frozen] or [(0.0, "", each) for each in self._plan.fine_tunings * (not frozen)]
            for _ in range(_ATTEMPTS if parents and self._family.backbones else 0):
                _, parent, genome = parents[min(rng.randrange(len(parents)) for _ in range(_TOURNAMENT_SIZE))]
                if (child := self._family.mutate(genome, rng)) and self._is_worth_starting(child, time_left, 0):
                    return child, (parent,) if parent else ()
        return None

    def _is_worth_starting(self, genome: Genome, time_left: float | None, sharing: int) -> bool:
        """Judge a genome. `sharing` workers would compute a founder's features, and a child is on its own."""
        trunk, plan = genome.trunk, self._plan
        assert trunk
        if genome in self._tried or trunk.source not in plan.pass_seconds:
            return False
        own_time = plan.seconds if time_left is None else time_left - self._reserved
        if not trunk.is_frozen:
            planned = [self._family.macs(each.trunk) for each in plan.fine_tunings if each.trunk]
            affordable = self._family.macs(trunk) <= _MOST_MACS_OVER_PLANNED * max(planned, default=0)
            return affordable and own_time > plan.tuning_seconds / 2
        if (whole := whole_of(trunk)) in self._passes:
            return bool(sharing) or own_time > 0
        seconds = plan.pass_seconds[trunk.source] * self._family.macs(whole)
        if sharing:
            return time_left is None or seconds / sharing <= min(time_left, _MOST_OVERRUN * own_time)
        return bool(plan.fine_tunings) and seconds <= min(own_time, plan.tuning_seconds) / 2

    def _candidate(self, genome: Genome, parents: tuple[str, ...], time_left: float | None) -> Candidate:
        new_id, plan = network_id(self._settings, next(self._numbers)), self._plan
        seed, schedule = Random(f"{self._settings.seed}/pretrained/{new_id}").getrandbits(31), Schedule(1)
        if not genome.is_frozen:
            steps = plan.tuning_epochs * max(1, self._family.training // genome.training.batch_size)
            schedule = Schedule(math.ceil(steps))
            if time_left is not None and self._settings.epochs is None:
                own_time = time_left - self._reserved
                seconds = own_time / max(1, round(own_time / plan.tuning_seconds))
                schedule = Schedule(math.ceil(_MOST_EPOCHS_OVER_PLANNED * steps), seconds)
        candidate = Candidate(new_id, "search", genome, seed, schedule, new_id, parents=parents)
        return replace(candidate, refit=self._refits and not genome.is_frozen)


class MixedSearch:
    """Give workers to the pretrained networks while those want any, and else to the networks from scratch.

    `from_scratch` is called with the time left when it is first needed, so that it plans for what there really is.
    """

    def __init__(self, transfer: TransferSearch, from_scratch: Callable[[float | None], Search]) -> None:
        self._transfer, self._from_scratch = transfer, from_scratch
        self._search: Search | None = None

    @property
    def exhausted(self) -> bool:
        return self._search is not None and self._search.exhausted

    def ask(self, time_left: float | None, slot: int = 0) -> Candidate | None:
        if candidate := self._transfer.ask(time_left):
            return candidate
        self._search = self._search or self._from_scratch(time_left)
        self._search.started_elsewhere = self._transfer.started
        return self._search.ask(time_left, slot)

    def tell(self, trial: Trial, slot: int = 0) -> None:
        if self._transfer.owns(trial):
            self._transfer.tell(trial)
        elif self._search:
            self._search.tell(trial, slot)
