"""Learn from the results so far which genomes score well, to choose parents and children through the noise."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from deap import base, tools

from menndl.evolution.policy import Predicting
from menndl.genome.interface import Breedable, Genome


@dataclass(eq=False)
class Observation:
    """One training. More `score` is better, and `cost` is what a trade-off weighs against it."""

    id: str
    genome: Genome
    score: float
    cost: float
    # Longer trainings score better, whatever the genome.
    effort: float = 0.0
    # What it took of a time budget, if there is one.
    seconds: float = 1.0
    features: Sequence[float] | None = None


class _ScoreAndCost(base.Fitness):  # type: ignore[misc]
    weights = (1.0, -1.0)


@dataclass(eq=False)
class _Ranked:
    result: Observation
    fitness: _ScoreAndCost


class Predictor:
    """Keep a bounded record of results, and fit a model to it. The model depends on the results' order alone.

    With `trades_off`, a result is good if few others are both better and cheaper.
    """

    def __init__(self, genomes: Breedable, trades_off: bool, refit_every: int = 1) -> None:
        self._genomes, self._trades_off, self._refit_every = genomes, trades_off, refit_every
        self._results: list[Observation] = []
        self._count, self._next_tuning = 0, Predicting.FEWEST_RESULTS
        self._tuned: ScoreModel | None = None
        self.model: ScoreModel | None = None

    def observe(self, result: Observation) -> None:
        self._results.append(result)
        self._count += 1
        if len(self._results) > 2.5 * Predicting.REMEMBERED:
            older, latest = self._results[: -Predicting.REMEMBERED], self._results[-Predicting.REMEMBERED :]
            self._results = (
                best_of(older, [each.score for each in older], Predicting.REMEMBERED, self._trades_off) + latest
            )
        # Models are fitted only when they are first asked, so replaying a long history fits one.
        if self._count >= self._next_tuning:
            self._next_tuning = math.ceil(Predicting.RETUNING_GROWTH * self._count)
            self.model = self._tuned = ScoreModel(self._genomes, list(self._results), self._trades_off, None)
        elif self._tuned and self._count % self._refit_every == 0:
            self.model = ScoreModel(self._genomes, list(self._results), self._trades_off, self._tuned)


class ScoreModel:
    """A Gaussian process from genomes' features to the normal scores of their ranks, which no outlier can sway."""

    def __init__(
        self, genomes: Breedable, results: list[Observation], trades_off: bool, tuned: "ScoreModel | None"
    ) -> None:
        self._genomes, self._results, self._trades_off, self._tuned = genomes, results, trades_off, tuned

    def leaders(self, count: int) -> list[Observation]:
        """List the best distinct genomes by their predicted score, which a lucky seed moves little."""
        return self._ranking[:count]

    def varied_leaders(self, count: int, founder_of: Callable[[str], str]) -> list[Observation]:
        """List leaders for an ensemble: first the best descendant of each founder, and then the others.

        Args:
            count: How many to list.
            founder_of: Gives, for a network's id, the id of the founder that it descends from.
        """
        best_of_founder: dict[str, Observation] = {}
        for each in self._ranking:
            best_of_founder.setdefault(founder_of(each.id), each)
        varied = list(best_of_founder.values())[:count]
        return [*varied, *(each for each in self._ranking if each not in varied)][:count]

    def most_promising(self, children: Sequence[Genome]) -> int:
        """Pick the child that is most promising for its time, and with a trade-off beside the results no costlier."""
        inputs = self._inputs([self._genomes.features(child) for child in children], self._results[-1].effort)
        mean, deviation = self._process.predict(inputs, return_std=True)
        promise = mean + Predicting.OPTIMISM * np.sqrt(np.maximum(0, deviation**2 - self._noise))
        log_cost, log_seconds = self._cost_model.predict(inputs).T
        promise -= Predicting.SLOWNESS_PENALTY * log_seconds
        if self._trades_off:
            costs = np.log2([each.cost for each in self._results])
            order = np.argsort(costs)
            cheaper = np.searchsorted(costs[order], log_cost, side="right") - 1
            promise -= np.maximum.accumulate(self._denoised[order])[cheaper.clip(min=0)]
        return int(promise.argmax())

    def close_rival(self, most_trainings: int) -> Observation | None:
        """Find the least tested of the leaders that noise cannot tell apart, if there are several."""
        scores = dict(zip(self._results, self._denoised, strict=True))
        leaders, trainings = self.leaders(4), Counter(map(self._key, self._results))
        rivals = [each for each in leaders if scores[leaders[0]] - scores[each] < math.sqrt(self._noise)]
        rival = min(rivals, key=lambda each: trainings[self._key(each)])
        return rival if len(rivals) > 1 and trainings[self._key(rival)] < most_trainings else None

    @cached_property
    def _features(self) -> np.ndarray:
        for each in self._results:
            each.features = each.features or self._genomes.features(each.genome)
        return np.array([each.features for each in self._results])

    def _inputs(self, features: Any, effort: Any) -> np.ndarray:
        inputs = np.column_stack([features, np.broadcast_to(effort, len(features))])
        return inputs - np.append(self._features.mean(axis=0), self._results[-1].effort)

    @cached_property
    def _process(self) -> Any:
        # Imported here because it takes a second, which a search of founders alone need not pay.
        from scipy.stats import rankdata
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

        shares = (rankdata([each.score for each in self._results]) - 0.5) / len(self._results)
        if self._tuned:
            process = GaussianProcessRegressor(self._tuned._process.kernel_, optimizer=None)
        else:
            smooth = ConstantKernel(0.5, (0.05, 20)) * Matern(3, (1.5, 20), nu=2.5)
            linear = ConstantKernel(0.02, (0.003, 1)) * DotProduct(1, "fixed")
            # What the features cannot explain is partly the genome's own, and comes back when it is trained again.
            own = ConstantKernel(Predicting.OWN, (Predicting.OWN, 1)) * Matern(0.01, "fixed", nu=np.inf)
            process = GaussianProcessRegressor(smooth + linear + own + WhiteKernel(0.1, (0.02, 1)))
        inputs = self._inputs(self._features, [each.effort for each in self._results])
        # It warns when a setting of the kernel ends at its bound, which is what the bounds are for.
        with warnings.catch_warnings(action="ignore"):
            return process.fit(inputs, list(map(NormalDist().inv_cdf, shares)))

    @cached_property
    def _cost_model(self) -> Any:
        from sklearn.linear_model import Ridge

        return Ridge(0.1).fit(self._process.X_train_, np.log2([(each.cost, each.seconds) for each in self._results]))

    @property
    def _noise(self) -> float:
        return self._process.kernel_.k2.noise_level

    @cached_property
    def _denoised(self) -> np.ndarray:
        return self._process.predict(self._inputs(self._features, self._results[-1].effort))

    @cached_property
    def _ranking(self) -> list[Observation]:
        distinct = {self._key(each): (each, score) for each, score in zip(self._results, self._denoised, strict=True)}
        results, scores = zip(*distinct.values(), strict=True)
        return best_of(results, scores, len(results), self._trades_off)

    def _key(self, result: Observation) -> tuple[float, ...]:
        assert result.features
        return tuple(result.features)


def best_of(results: Sequence[Observation], scores: Sequence[float], count: int, trades_off: bool) -> list[Observation]:
    """Sort results by score, or with a trade-off by non-dominated fronts of score and cost, and keep the first."""
    ranked = [_Ranked(each, _ScoreAndCost((score, each.cost))) for each, score in zip(results, scores, strict=True)]
    fronts = tools.sortLogNondominated(ranked, count) if trades_off else [ranked]
    by_score = (each for front in fronts for each in sorted(front, key=lambda each: -each.fitness.values[0]))
    return [each.result for each in by_score][:count]
