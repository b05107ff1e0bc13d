"""Choose an ensemble's members. No selector reads the test set."""

from collections.abc import Callable

from ensemble.errors import EnsembleError
from ensemble.greedy import greedy
from ensemble.pool import Ensemble, Pool

Selector = Callable[[Pool, int], Ensemble]


def top_k(pool: Pool, k: int) -> Ensemble:
    ranking = pool.ranking()
    if k > len(ranking):
        raise EnsembleError(
            f"k is {k}, but the pool holds only {len(ranking)} independently trained networks. "
            f"Use -k {len(ranking)} or less, extend the search, or pool more runs."
        )
    return Ensemble.uniform(ranking[:k])


def top_1x(pool: Pool, k: int) -> Ensemble:
    winner = pool.ranking()[0]
    copies = pool.copies_of(winner)
    if k > len(copies):
        raise EnsembleError(
            f"k is {k}, but the best network, {winner.id}, has {len(copies)} retrained copies. "
            f"Run `menndl retrain` on the same runs with --copies {k} first."
        )
    return Ensemble.uniform(copies[:k])


SELECTORS: dict[str, Selector] = {"top-k": top_k, "top1x": top_1x, "greedy": greedy}
