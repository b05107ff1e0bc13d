"""Train the best genome of a pool afresh."""

import time
from collections.abc import Sequence
from pathlib import Path

from menndl.api.session import Session, take_over
from menndl.evolution.retraining import Retraining
from menndl.progress import Reporter
from menndl.store.claim import claiming
from menndl.store.data_file import map_images
from menndl.store.journal import Budget
from menndl.store.pooling import load_pool
from menndl.store.run import Run
from menndl.tasks import Workers


def run_retraining(runs: Sequence[Run], copies: int, workers: Workers, reporter: Reporter) -> list[str]:
    began, pool = time.time(), load_pool(runs)
    winner = pool.ranking()[0]
    existing, file = len(pool.copies_of(winner)), Path(winner.source)
    run = next(run for run in runs if run.network(file.stem) == file)
    reporter.say(f"The best network is {winner.id} in {run.folder}. It has {existing} of {copies} copies.")
    if existing < copies:
        map_images(run, "train")
        budget = Budget(networks=copies)
        with claiming(run) as claim:
            retraining = Retraining(run.read_settings(), take_over(run), file.stem, copies - existing)
            with (
                Session(run, claim, workers, reporter).master("retrain", budget, began) as master,
                reporter.tracking(budget, began, existing),
            ):
                master.work_through(retraining)
    return [copy.id for copy in load_pool(runs).copies_of(winner)[:copies]]
