"""The networks that go into a Supermodel: the best of a search, or its best genome taught by a recipe."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from ensemble.pool import Entry, Pool, Split
from ensemble.selection import top_k
from ensemble.supermodel.merging import Tolerance
from ensemble.supermodel.paper.recipes import RECIPES, School
from menndl.nn.network import Network, stored_networks
from menndl.report.progress import Reporter
from menndl.store.model_file import read_model
from menndl.store.network_file import read_record, was_flipped
from menndl.store.run import Run
from menndl.store.trial import Success
from menndl.supermodel.request import SupermodelRequest
from menndl.training.coaching import coach_for, examples_of
from menndl.training.trials import TrialRunner

DEFAULT_MEMBERS = 4
# For telling known skills while training, before validation can choose one.
_RESET_TAU = 0.1


@dataclass(frozen=True)
class Base:
    """`stored_logits` spares a network that is as the search left it from being run again."""

    id: str
    network: Network
    stored_logits: Callable[[Split], np.ndarray] | None = None


class Faculty:
    """Trains as the pool's best network was trained."""

    def __init__(
        self, runs: Sequence[Run], pool: Pool, request: SupermodelRequest, device: torch.device, reporter: Reporter
    ) -> None:
        self._pool, self._request, self._device, self._reporter = pool, request, device, reporter
        file = Path(pool.ranking()[0].source)
        self.run = next(run for run in runs if run.network(file.stem) == file)
        self._runner, (candidate, trial) = TrialRunner(self.run, device), read_record(file)
        assert isinstance(trial.outcome, Success)
        self._genome, self.data = candidate.genome, self._runner.data(candidate.seed)
        self.training, self.validation = examples_of(self.data)
        self.coach = coach_for(self._genome.training, was_flipped(file), device, request.seed, reporter.count_steps)
        self.best_steps = trial.outcome.cumulative_steps

    def members(self) -> list[Base]:
        request = self._request
        if request.recipe != "search":
            return list(self._taught(request.k or DEFAULT_MEMBERS))
        chosen = top_k(self._pool, request.k or min(DEFAULT_MEMBERS, len(self._pool.ranking())))
        return [self._from_search(entry) for entry in chosen.members]

    def _from_search(self, entry: Entry) -> Base:
        network = stored_networks(read_model(Path(entry.source)))[0].tuned_for(self._device)
        if not self._request.sparsity:
            return Base(entry.id, network, entry.logits)
        self._reporter.say(f"Pruning and fine-tuning {entry.id}.")
        self._school().prune(network)
        return Base(entry.id, network)

    def _taught(self, wanted: int) -> Iterator[Base]:
        name, number = self._request.recipe, 0
        self._reporter.say(f"Training {wanted} network(s) of the best genome by the recipe `{name}`.")
        for number, network in enumerate(self._school().acquire(RECIPES[name], wanted), start=1):
            assert isinstance(network, Network)
            self._reporter.say(f"Trained {name}-{number}.")
            yield Base(f"{name}-{number}", network)
        if number < wanted:
            self._reporter.say("Next to no training errors are left, so there is nothing for another network to learn.")

    def _school(self) -> School:
        request, seeds = self._request, count(self._request.seed + 1)
        epochs = self.best_steps * self.coach.batch_size / len(self.training)
        # Filters that start as the identity are mostly zeros, which GraSP cannot rank.
        fresh = partial(self._runner.fresh_network, self._genome, data=self.data, as_identity=not request.sparsity)
        return School(
            lambda: fresh(next(seeds)),
            self.training,
            self.coach,
            epochs if request.epochs is None else request.epochs,
            request.sparsity,
            Tolerance(_RESET_TAU) if request.tau is None else Tolerance(request.tau, request.absolute_tau),
        )
