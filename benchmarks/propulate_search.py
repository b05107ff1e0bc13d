"""Propulate's default evolution, driving menndl's trainer on one core for each MPI rank.

It needs a space of fixed length, so it varies the shape of menndl's designs and their training. Short trainings search
for 60% of the time, and every rank then trains the winner for the rest; with `epochs` in the settings, the search has
all of the time. Its networks get the same greedy ensemble as menndl's.
"""

import argparse
import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from random import Random

import propulate
from mpi4py import MPI

import menndl
from menndl.data.loading import load_dataset
from menndl.evolution.workers import Assignment
from menndl.genome.designs import Design, at_width, reference_width, usual_training
from menndl.genome.genes import Genome
from menndl.genome.space import Problem
from menndl.runtime.executor import Executor
from menndl.runtime.slots import Slot
from menndl.settings import resolve_settings
from menndl.store.data_file import read_manifest, store_dataset
from menndl.store.run import Run, network_id
from menndl.store.trial import Candidate, Schedule, Success

SEARCH_SHARE, SEARCH_STEPS, POPULATION = 0.6, 120, 4
LIMITS = {
    **{f"width{stage}": (0.5 * 2**stage, 1.5 * 2**stage) for stage in range(3)},
    **{f"depth{stage}": (1, 3) for stage in range(3)},
    "readout": ("max", "mean", "flatten"),
    "activation": ("relu", "gelu", "silu"),
    "residual": ("no", "yes"),
    "optimiser": ("sgd", "adamw", "muon"),
    "log_rate": (-1.5, 1.5),
}


def express(traits: propulate.Individual, problem: Problem, images: int) -> Genome:
    stages = tuple((traits[f"width{stage}"],) * traits[f"depth{stage}"] for stage in range(3))
    design = Design(stages, traits["readout"], traits["activation"], residual=traits["residual"] == "yes")
    training = replace(usual_training(images), optimiser=traits["optimiser"], learning_rate=2 ** traits["log_rate"])
    return at_width(design, reference_width(problem), training, problem)


def main() -> None:
    began, world = time.time(), MPI.COMM_WORLD
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("data", Path), ("--out", Path), ("--time", float), ("--config", Path)):
        parser.add_argument(name, type=kind)
    arguments = parser.parse_args()
    run, settings = Run(arguments.out), resolve_settings(arguments.config, {}, None)
    if world.rank == 0:
        run.create(settings)
        store_dataset(run, load_dataset(arguments.data))
    executor = Executor(Slot("cpu", 1))
    world.barrier()
    data = read_manifest(run)
    problem = Problem(data.preprocessing.image_shape, data.task.output_size, settings.searched_space())
    images = len(data.train_targets) - len(data.validation_indices)
    numbers = iter(range(world.rank, 1_000_000, world.size))
    end = began + arguments.time
    search_end = end if settings.epochs else began + SEARCH_SHARE * arguments.time

    def train(genome: Genome, steps: float, deadline: float) -> float:
        name = network_id(settings, number := next(numbers))
        candidate = Candidate(name, "search", genome, 1_000_000 * settings.seed + number, Schedule(int(steps)), name)
        outcome = executor.execute(Assignment(run.folder, candidate, deadline - time.time()), time.time()).outcome
        return -outcome.fitness if isinstance(outcome, Success) else 0.0

    def loss(traits: propulate.Individual) -> float:
        genome = express(traits, problem, images)
        steps = settings.epochs * (images // genome.training.batch_size) if settings.epochs else SEARCH_STEPS
        value = train(genome, steps, search_end)
        if time.time() > search_end - 1:
            # Propulate has no time limit: this ends its loop.
            propulator.generations = 0
        return value

    rng = Random(f"{settings.seed}/{world.rank}")
    propagator = propulate.get_default_propagator(POPULATION, LIMITS, rng=rng)
    propulator = propulate.Propulator(loss, propagator, rng, checkpoint_path=run.folder / "propulate")
    propulator.propulate()
    if not settings.epochs:
        train(express(min(propulator.population, key=lambda each: each.loss), problem, images), 1e9, end)
    world.barrier()
    if world.rank == 0:
        print(json.dumps(asdict(menndl.ensemble(run.folder, method="greedy"))))


if __name__ == "__main__":
    main()
