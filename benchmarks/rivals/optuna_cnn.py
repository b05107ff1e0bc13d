"""Optuna as a careful user runs it: TPE with pruning on two processes for 60% of the budget,
then the winner retrained on both cores for the rest.  usage: optuna_cnn.py DATA.npz SECONDS [SEED]"""

import multiprocessing as mp
import sys
import tempfile
import time

import optuna
import torch
from common import accuracy, batches, conv, fit_for, head, load, step
from optuna.storages.journal import JournalFileBackend, JournalStorage
from torch import nn

STEPS, REPORTS = 240, 4


def build(trial: optuna.trial.BaseTrial, channels: int, classes: int) -> tuple[nn.Module, float, float]:
    layers, k = [], trial.suggest_categorical("kernel", [3, 5])
    for stage in range(3):
        width = 8 * trial.suggest_int(f"width{stage}", 2 << stage, 6 << stage)
        for i in range(trial.suggest_int(f"depth{stage}", 1, 2)):
            layers.append(conv(channels, width, pool=i == 0, k=3 if stage else k))
            channels = width
    lr, decay = trial.suggest_float("lr", 5e-4, 1e-2, log=True), trial.suggest_float("decay", 1e-2, 0.3, log=True)
    return nn.Sequential(*layers, head(channels, classes)).to(memory_format=torch.channels_last), lr, decay


def study(journal: str, seed: int) -> optuna.Study:
    return optuna.create_study(
        study_name="cnn",
        storage=JournalStorage(JournalFileBackend(journal)),
        direction="maximize",
        load_if_exists=True,
        sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )


def search(path: str, journal: str, deadline: float, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    x, y, _, _ = load(path)

    def objective(trial: optuna.Trial) -> float:
        model, lr, decay = build(trial, x.shape[1], int(y.max()) + 1)
        opt = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
        for n, i in zip(range(1, STEPS + 1), batches(len(x) - 2000, 128), strict=False):
            step(model.train(), opt, x[i], y[i], lr, n / STEPS)
            if time.time() > deadline:
                raise optuna.TrialPruned
            if n % (STEPS // REPORTS) == 0:
                score = accuracy(model, x[-2000:], y[-2000:])
                trial.report(score, n)
                if n < STEPS and trial.should_prune():
                    raise optuna.TrialPruned
        return score

    study(journal, seed).optimize(objective, timeout=deadline - time.time())


if __name__ == "__main__":
    path, seconds, seed = sys.argv[1], int(sys.argv[2]), int((sys.argv[3:] or [0])[0])
    start, journal = time.time(), tempfile.mkdtemp() + "/journal"
    shared = study(journal, seed)
    jobs = [
        mp.get_context("spawn").Process(target=search, args=(path, journal, start + 0.6 * seconds, 2 * seed + r))
        for r in (0, 1)
    ]
    [j.start() for j in jobs]
    [j.join() for j in jobs]
    x, y, tx, ty = load(path)
    model, lr, decay = build(optuna.trial.FixedTrial(shared.best_params), x.shape[1], int(y.max()) + 1)
    fit_for(model, x, y, start + seconds - time.time(), lr, decay)
    print(f"optuna: {len(shared.trials)} trials, test {accuracy(model, tx, ty):.4f}")
