"""Compare search strategies on NAS-Bench-Macro (Su and others, 2021), a table of 6,561 trained CIFAR-10 networks.

A search sees one of a network's three accuracies, and is judged by the mean of all three for the network that it picks.
A training takes a time that grows with its FLOPs. Over the limit, every strategy's proposal is shrunk in the same way.
"""

import argparse
import csv
import gzip
import heapq
import json
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from random import Random

import optuna
from threadpoolctl import threadpool_limits

from menndl.evolution.assembly import breeding_alone
from menndl.evolution.plan import Planner
from menndl.genome.interface import Child
from menndl.graph.graph import Cost, Graph, Node
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.trial import Success, Trial

LAYERS, CHOICES, CHECKPOINTS = 8, "012", (25, 50, 100, 200)


class Digits(str):
    """A row of the table, as a genome that is trained from scratch."""

    family, is_frozen, spectrogram = "cnn", False, False


class Table:
    """The benchmark as a `GenomeFamily`. A genome is eight digits, one for the block at each layer."""

    def __init__(self, rows: dict[str, dict], most_flops: float) -> None:
        self.rows, self._most_flops = rows, most_flops

    def repaired(self, genome: str, rng: Random) -> str:
        while self.rows[genome]["flops"] > self._most_flops:
            place = rng.choice([place for place, digit in enumerate(genome) if digit != "0"])
            genome = f"{genome[:place]}{int(genome[place]) - 1}{genome[place + 1 :]}"
        return Digits(genome)

    def sample(self, rng: Random) -> str:
        return self.repaired("".join(rng.choices(CHOICES, k=LAYERS)), rng)

    def mutate(self, genome: str, mutations: int, rng: Random) -> Child:
        for place in rng.choices(range(LAYERS), k=mutations):
            genome = genome[:place] + rng.choice(CHOICES.replace(genome[place], "")) + genome[place + 1 :]
        return Child(self.repaired(genome, rng), {})

    def cross(self, first: str, second: str, rng: Random) -> Child:
        cut = rng.randrange(1, LAYERS)
        return Child(first[:cut] + second[cut:], {})

    def features(self, genome: str) -> list[float]:
        costs = [math.log2(self.rows[genome]["flops"]), 0.5 * math.log2(self.rows[genome]["params"])]
        return [0.7 * (digit == choice) for digit in genome for choice in CHOICES] + costs

    def express(self, genome: str) -> Graph:
        return Graph((self.rows[genome]["flops"],), (Node("cost", "linear", ("input",), {"units": 1}),))

    def describe(self, genome: str) -> str:
        return genome

    def changes(self, parent: str, child: str) -> tuple[str, ...]:
        return ()

    def batch_size(self, genome: str) -> int:
        return 128

    def reference(self, width: float = 1) -> str:
        return "1" * LAYERS

    def designs(self, macs: float, epochs: float, timed: bool) -> Iterator[str]:
        return iter(())

    def limited_to(self, macs: float) -> "Table":
        return self


class RandomSearch:
    """Proposes untried networks, and picks the one with the best mean of what it has seen."""

    def __init__(self, table: Table, workers: int, seed: int) -> None:
        self.table, self.rng, self.seen, self.asked = table, Random(seed), defaultdict(list), set()

    def ask(self) -> tuple[object, str]:
        genome = next((each for each in (self.propose() for _ in range(50)) if each not in self.asked), None)
        self.asked.add(genome := genome or self.table.sample(self.rng))
        return None, genome

    def propose(self) -> str:
        return self.table.sample(self.rng)

    def tell(self, ticket: object, genome: str, accuracy: float) -> None:
        self.seen[genome].append(accuracy)

    def pick(self) -> str:
        return max(self.seen, key=lambda genome: statistics.mean(self.seen[genome]))


class RegularisedEvolution(RandomSearch):
    """Real and others (2019), never training a network twice."""

    def __init__(self, table: Table, workers: int, seed: int, population: int, tournament: int) -> None:
        super().__init__(table, workers, seed)
        self.population, self.tournament = deque(maxlen=population), tournament

    def propose(self) -> str:
        if len(self.asked) < self.population.maxlen or not self.population:
            return super().propose()
        return self.table.mutate(max(self.rng.choices(self.population, k=self.tournament))[1], 1, self.rng).genome

    def tell(self, ticket: object, genome: str, accuracy: float) -> None:
        super().tell(ticket, genome, accuracy)
        self.population.append((accuracy, genome))


class Tpe(RandomSearch):
    """Optuna's multivariate TPE. It is told of the network that was trained, if that had to be shrunk."""

    def __init__(self, table: Table, workers: int, seed: int) -> None:
        super().__init__(table, workers, seed)
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=workers > 1)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self.space = {
            str(place): optuna.distributions.CategoricalDistribution(tuple(CHOICES)) for place in range(LAYERS)
        }

    def ask(self) -> tuple[object, str]:
        trial = self.study.ask(self.space)
        return trial, self.table.repaired("".join(trial.params[name] for name in self.space), self.rng)

    def tell(self, ticket: optuna.Trial, genome: str, accuracy: float) -> None:
        super().tell(ticket, genome, accuracy)
        if (trained := dict(zip(self.space, genome, strict=True))) == ticket.params:
            self.study.tell(ticket, accuracy)
        else:
            self.study.tell(ticket, state=optuna.trial.TrialState.FAIL)
            self.study.add_trial(optuna.trial.create_trial(params=trained, distributions=self.space, value=accuracy))


class Menndl(RandomSearch):
    """The real plan, search, breeder and population. With the predictor it picks the leader, as a promotion does."""

    def __init__(self, table: Table, workers: int, seed: int, predictor: bool) -> None:
        super().__init__(table, workers, seed)
        settings = Settings(seed=seed, founders="random", predictor=predictor)
        planner = Planner(settings, table, 50_000, workers)
        # The networks that are still training at the last checkpoint need room too.
        self.search, self.arm = breeding_alone(planner, History(), max(CHECKPOINTS) + workers, None)

    def ask(self) -> tuple[object, str]:
        candidate = self.search.ask(None)
        return candidate.id, candidate.genome

    def tell(self, ticket: str, genome: str, accuracy: float) -> None:
        super().tell(ticket, genome, accuracy)
        row = self.table.rows[genome]
        self.search.tell(
            Trial(ticket, "", "", 1, Success(accuracy, accuracy, 1, Cost(row["params"], row["flops"], 1), ""))
        )

    def pick(self) -> str:
        model = self.arm.model
        return model.leaders(1)[0].genome if model else super().pick()


STRATEGIES = {
    "random": RandomSearch,
    "regularised-10": lambda *given: RegularisedEvolution(*given, population=10, tournament=5),
    "regularised-25": lambda *given: RegularisedEvolution(*given, population=25, tournament=10),
    "tpe": Tpe,
    "menndl-no-predictor": lambda *given: Menndl(*given, predictor=False),
    "menndl": lambda *given: Menndl(*given, predictor=True),
}


def search(strategy: RandomSearch, table: Table, workers: int, seed: int) -> Iterator[float]:
    """Yield the true accuracy of the pick whenever the finished trainings reach a checkpoint."""
    rng, running, now, started = Random(f"noise/{seed}"), [], 0.0, 0
    for finished in range(1, max(CHECKPOINTS) + 1):
        while len(running) < workers and started < max(CHECKPOINTS):
            (ticket, genome), started = strategy.ask(), started + 1
            seconds = (20e6 + table.rows[genome]["flops"]) * rng.uniform(0.9, 1.1)
            heapq.heappush(running, (now + seconds, started, ticket, genome))
        now, _, ticket, genome = heapq.heappop(running)
        strategy.tell(ticket, genome, rng.choice(table.rows[genome]["test_acc"]))
        if finished in CHECKPOINTS:
            yield table.rows[strategy.pick()]["mean_acc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the benchmark's JSON file, gzipped")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--limits", nargs="+", type=float, default=[math.inf, 50e6], help="on FLOPs")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 100], help="the first, and one past the last")
    parser.add_argument("--out", type=Path, default=Path("results/nas_bench.csv"), help="rows are appended")
    arguments = parser.parse_args()
    rows = json.loads(gzip.decompress(arguments.table.read_bytes()))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not arguments.out.exists():
        names = (f"{what}_{count}" for count in CHECKPOINTS for what in ("mean", "standard_error"))
        arguments.out.write_text(f"most_flops,workers,strategy,seeds,{','.join(names)}\n")
    for limit, workers, name in product(arguments.limits, arguments.workers, arguments.strategies):
        table, seeds = Table(rows, limit), range(*arguments.seeds)
        with threadpool_limits(1):
            picks = [list(search(STRATEGIES[name](table, workers, seed), table, workers, seed)) for seed in seeds]
        pairs = [
            (statistics.mean(each), statistics.stdev(each) / len(each) ** 0.5) for each in zip(*picks, strict=True)
        ]
        row = [limit, workers, name, len(seeds), *(f"{value:.3f}" for pair in pairs for value in pair)]
        print(*row, flush=True)
        with arguments.out.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    main()
