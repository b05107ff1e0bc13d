"""Neural Ensemble Search with regularised evolution (NES-RE; Zaidi and others, 2021), on menndl's genomes and trainer.

The population and the number of parents are its authors' defaults. It starts from menndl's designs, and not from
random genomes, which only helps it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from random import Random
from unittest.mock import patch

import numpy as np
from scipy.special import softmax

from menndl.evolution.breeding import Breeder, Offspring
from menndl.store.data_file import read_manifest
from menndl.store.network_file import read_logits
from menndl.store.run import Run
from menndl.store.trial import Candidate, Success

POPULATION, PARENTS = 50, 10


def likelihoods(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return softmax(logits, axis=1)[np.arange(len(targets)), targets]


def forward_selection(of_each: Sequence[np.ndarray], count: int) -> list[int]:
    """Add, without replacement, the network that most lowers the ensemble's log loss."""
    stacked, picks = np.stack(of_each), list[int]()
    for _ in range(min(count, len(stacked))):
        fits = np.log(stacked + stacked[picks].sum(0) + 1e-12).mean(1)
        fits[picks] = -np.inf
        picks.append(int(fits.argmax()))
    return picks


@contextmanager
def breeding_by_nes(run: Run) -> Iterator[None]:
    """Have a search in this process mutate a member of the best ensemble of its latest networks."""
    population, targets = deque(maxlen=POPULATION), cache(lambda: read_manifest(run).validation_targets)

    class EnsembleSearch(Breeder):
        def report(self, candidate: Candidate, success: Success | None, seconds: float) -> None:
            self._population.report(candidate.id, success.fitness if success else None)
            if success:
                logits = read_logits(run.network(candidate.id), "validation")
                population.append((candidate, likelihoods(logits, targets())))

        def _child(self, rng: Random, attempt: int) -> Offspring:
            parent, _ = population[rng.choice(forward_selection([each for _, each in population], PARENTS))]
            return Offspring(self._genomes.mutate(parent.genome, 1, rng).genome, (parent.id,))

    with patch("menndl.evolution.trained_arms.Breeder", EnsembleSearch):
        yield
