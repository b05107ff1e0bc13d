import csv
import json
import shutil
import statistics
from itertools import combinations

import numpy as np
import pytest
from helpers import TASK, command, stored
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import comb, softmax

import menndl
from ensemble.draws import draw_pools
from ensemble.errors import EnsembleError
from ensemble.pool import Entry, Pool
from ensemble.study import run_study
from menndl.store.pooling import load_pool
from menndl.store.run import Run


def network(name, fitness, votes, copy_of=None):
    """Of four images, all of class 0. A vote above zero is right, and a larger one is surer."""
    logits = np.stack([votes, np.zeros(4)], axis=1)
    return Entry(name, fitness, name, name, lambda split: logits, copy_of)


def pool_of(*entries, test_targets=(0, 0, 0, 0)):
    return Pool(TASK, entries, None, None if test_targets is None else np.array(test_targets))


def cells(table):
    return {(row.runs, row.ensemble): (row.pools, row.ensembles, row.mean, row.std) for row in table.itertuples()}


def test_the_tables_of_a_tiny_pool_are_those_worked_out_on_paper():
    first = pool_of(
        network("a1", 0.9, [2, 2, -1, -2]),
        network("a2", 0.6, [2, -1, 2, -2]),
        network("a1 again", 0.99, [1, 1, -1, -1], copy_of="a1"),
        network("a1 once more", 0.1, [1, 1, -2, 2], copy_of="a1"),
    )
    second = pool_of(network("b1", 0.8, [1, 1, 3, -1]), network("b2", 0.7, [1, 1, 1, 3]))
    study, nan, spread = run_study([first, second], 24, 0), np.nan, 0.25 / np.sqrt(2)
    accuracy = {
        (1, "top-1"): (2, 2, 0.625, spread),
        (1, "top-2"): (2, 2, 0.875, spread),
        (1, "top-1x2"): (1, 1, 0.75, nan),
        (2, "top-1"): (1, 1, 0.5, nan),
        (2, "top-2"): (1, 1, 0.75, nan),
        (2, "top-4"): (1, 1, 0.75, nan),
        (2, "top-1x2"): (1, 1, 0.75, nan),
    }
    assert list(cells(study.accuracy)) == list(accuracy)
    np.testing.assert_allclose(list(cells(study.accuracy).values()), list(accuracy.values()))
    # The four differ pairwise on 2, 1, 2, 1, 2 and 1 images. Each pair fills two of 16 cells.
    np.testing.assert_allclose(study.diversity["mean"], [0, 3 / 16, 1 / 8, 0, 1 / 8, 2 * 9 / 4 / 16, 1 / 8])
    notes = " ".join(study.notes)
    for said in ("2 of 1 run(s), 1 of 2 run(s)", "Pools of 4, 8 need", "only 2", "not like for like", "Greedy"):
        assert said in notes


def test_pools_that_all_give_one_ensemble_show_no_deviation():
    runs = [pool_of(network(str(number), number, [1, 1, -1, number - 4.5])) for number in range(6)]
    agreeing = next(seed for seed in range(99) if all(5 in pool for pool in draw_pools(6, 4, 2, seed)))
    np.testing.assert_equal(cells(run_study(runs, 2, agreeing).accuracy)[4, "top-1"], (2, 1, 0.75, np.nan))


def test_a_study_needs_images_that_no_network_has_trained_on():
    with pytest.raises(EnsembleError, match="no test set"):
        run_study([pool_of(network("a", 1, [1] * 4), test_targets=None)], 24, 0)


@given(st.integers(1, 30), st.sampled_from([1, 2, 4, 8]), st.integers(1, 80), st.integers(0, 9))
def test_draws_are_seeded_and_distinct(runs, size, repeats, seed):
    pools = draw_pools(runs, size, repeats, seed)
    assert len(set(map(frozenset, pools))) == len(pools) == min(repeats, comb(runs, size, exact=True))
    assert all(len(set(pool) & set(range(runs))) == size for pool in pools)
    assert pools == draw_pools(runs, size, repeats, seed)


def test_the_command_on_two_small_searches(two_runs, digits, tmp_path):
    def accuracy_of_top_two(runs):
        networks = [each for run in runs for each in stored(run).values()]
        # Ties in fitness go to the lower loss.
        losses = {each.id: each.loss for each in load_pool([Run(run) for run in runs]).entries}
        best = sorted(networks, key=lambda each: (-each["fitness"], losses[each["id"]]))[:2]
        return np.mean(sum(softmax(each["test"].astype(float), axis=1) for each in best).argmax(1) == digits["y_test"])

    done = command("study", *two_runs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    alone, [both] = ([accuracy_of_top_two(pool) for pool in combinations(two_runs, size)] for size in (1, 2))
    assert f"{100 * statistics.mean(alone):.2f} ± {100 * statistics.stdev(alone):.2f} (2/2)" in done.stdout
    assert f"{100 * both:.2f} (1/1)" in done.stdout
    assert "±" in done.stdout.partition("Diversity")[2].partition("Mean")[0]
    rows = list(csv.DictReader((tmp_path / "study" / "draws.csv").read_text().splitlines()))
    assert {row["pool"]: row["members"].split() for row in rows if row["ensemble"] == "greedy"}["1 2"] == (
        menndl.ensemble(two_runs, method="greedy").members
    )
    assert all((tmp_path / "study" / f"{name}.png").read_bytes()[1:4] == b"PNG" for name in ("accuracy", "diversity"))
    again = command("study", *two_runs, "--json", cwd=tmp_path).stdout
    assert json.loads(again, parse_constant=pytest.fail)["accuracy"][-1]["std"] is None
    assert f"{100 * both:.2f} (1/1)" in menndl.report(two_runs, out=tmp_path / "a.html").read_text(encoding="utf-8")


def test_one_run_is_never_two_and_no_file_of_the_users_is_replaced(two_runs, tmp_path):
    first, other = two_runs
    for repeat in (other, shutil.copytree(other, tmp_path / "copy")):
        with pytest.raises(menndl.MenndlError, match="Give each run once"):
            menndl.study([first, other, repeat])
    for name in ("diversity.png", "accuracy.csv"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(menndl.MenndlError, match=f"{name} exists"):
            menndl.study(two_runs, out=tmp_path)
        assert (tmp_path / name).read_text() == "mine"
