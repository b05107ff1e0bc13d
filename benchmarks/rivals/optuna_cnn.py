"""Tune one residual network with Optuna's TPE for half of the budget, and train the winner for the rest.

The first trial has the settings of single_cnn.py.
"""

from protocol import read_problem  # isort: skip

from dataclasses import asdict, replace

import numpy as np
import optuna
import torch
from single_cnn import Settings, fit
from sklearn.model_selection import train_test_split

SEARCH_SHARE, TRIALS, RANDOM_TRIALS, MOST_VALIDATED = 0.5, 10, 4, 500


def main() -> None:
    problem = read_problem(__doc__)
    torch.manual_seed(problem.seed)
    validated = min(MOST_VALIDATED, len(problem.y) // 5)
    x, held_x, y, held_y = train_test_split(problem.x, problem.y, test_size=validated, random_state=problem.seed)
    smaller = replace(problem, x=x, y=y, test_x=held_x)

    def validation_error(trial: optuna.Trial) -> float:
        settings = Settings(
            trial.suggest_float("widening", 0.5, 2.0, log=True),
            trial.suggest_int("blocks", 0, 2),
            trial.suggest_float("learning_rate", 5e-4, 1e-2, log=True),
            trial.suggest_float("weight_decay", 1e-2, 0.3, log=True),
        )
        _, predictions = fit(smaller.ending_in(SEARCH_SHARE * problem.seconds / TRIALS), settings)
        errors = predictions() != held_y if problem.task == "classification" else (predictions() - held_y) ** 2
        return float(np.mean(errors))

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=problem.seed, n_startup_trials=RANDOM_TRIALS))
    study.enqueue_trial(asdict(Settings()))
    study.optimize(validation_error, timeout=SEARCH_SHARE * problem.seconds)
    steps, predictions = fit(problem, Settings(**study.best_params))
    problem.fitted(f"{len(study.trials)} trials, then {steps} steps")
    problem.answer(predictions())


if __name__ == "__main__":
    main()
