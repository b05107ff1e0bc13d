"""The benchmark suite: its splits, errors, score, runs, table and report."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.suite import datasets, table
from benchmarks.suite.contenders import REPOSITORY, Commit, Job, Outcome, Rival, named
from benchmarks.suite.datasets import DATASETS, SUBSETS, Dataset
from benchmarks.suite.entries import Cost, Entry
from benchmarks.suite.lanes import claim
from benchmarks.suite.portfolio import greedy_order, learn_portfolio
from benchmarks.suite.replay import Table, error_on_test
from benchmarks.suite.report import write_report
from benchmarks.suite.runs import COLUMNS, Comparison, read_runs
from benchmarks.suite.score import BEST_RIVAL, at_budget, compare
from benchmarks.suite.sources import Examples
from benchmarks.suite.summary import summarise
from menndl.evolution import portfolio
from menndl.evolution.policy import Ladder


def prepared(work, examples, train, test, name="strawberries", **facts):
    dataset = Dataset(name, "download", lambda folder: examples, train, test, **facts)
    (work / "download").mkdir()
    datasets.prepare(dataset, work, work)
    return dataset


@pytest.fixture
def spectra(tmp_path):
    """A quarter of the spectra have a peak."""
    labels = np.arange(160) % 4 == 0
    values = np.random.default_rng(0).normal(size=(160, 32)) + 6 * np.outer(labels, np.hanning(32))
    return prepared(tmp_path, Examples(values.astype("f4"), labels), 80, 80, kind="spectra", dims=1)


def test_the_suite_has_every_kind_of_data():
    kinds = [each.kind for each in DATASETS.values()]
    assert len(kinds) >= 20 and kinds.count("images") >= 12
    assert set(kinds) == {"images", "signals", "sound", "spectra", "volumes", "masks"}
    assert all(set(names) <= set(DATASETS) for names in SUBSETS.values())


def test_a_split_keeps_groups_apart_and_is_always_the_same():
    groups = np.repeat(np.arange(20), 10)
    examples = Examples(range(200), np.arange(200) % 2, groups=groups)
    dataset = Dataset("made", "", None, 150, 50)
    train, test = datasets.split(dataset, examples)
    assert (len(train), len(test)) == (150, 50)
    assert not set(groups[train]) & set(groups[test])
    assert np.array_equal(test, datasets.split(dataset, examples)[1])
    arrays = table.with_validation(dataset, {"y_train": train % 2, "groups_train": groups[train]})
    assert not set(arrays["groups_train"]) & set(arrays["groups_val"])


def test_the_authors_split_is_kept():
    examples = Examples(range(100), np.arange(100) % 2, is_test=np.arange(100) >= 70)
    train, test = datasets.split(Dataset("made", "", None, 40, 20), examples)
    assert (len(train), len(test)) == (40, 20)
    assert train.max() < 70 <= test.min()


def test_contenders_get_shuffled_test_targets(spectra, tmp_path):
    given, truth = np.load(spectra.file(tmp_path)), datasets.true_targets(spectra, tmp_path)
    has_peak = given["x_test"].mean(axis=1) > 1.5
    assert np.array_equal(has_peak, truth)
    assert np.mean(has_peak == given["y_test"]) < 0.8


def test_a_shrunk_set_averages_blocks_of_pixels_and_keeps_the_channels(tmp_path):
    image = np.dstack([np.kron([[0, 40], [80, 120]], [[1, 0], [0, 1]]), np.full((4, 4), 7)]).astype("u1")
    dataset = prepared(tmp_path, Examples([image] * 8, np.arange(8) % 2), 4, 4, shrink=2)
    assert np.load(dataset.file(tmp_path))["x_test"][0].tolist() == [[[0, 7], [20, 7]], [[40, 7], [60, 7]]]


def test_an_extended_run_is_made_in_three_jobs_with_the_repositorys_settings_file(spectra, tmp_path, monkeypatch):
    commands = []

    def record(job, command, log, environment):
        commands.append([str(part) for part in command])
        return '{"members": []}'

    monkeypatch.setattr(Job, "call", record)
    contender = named("HEAD extended --config benchmarks/suite/founders.toml")
    contender.run(Job(spectra, 120, 0, tmp_path, tmp_path), None)
    assert contender.name.endswith(" extended --config benchmarks/suite/founders.toml")
    assert [each[-1] for each in commands[:-1]] == ["30s", "60s", "120s"]
    assert commands[0][-3] == str(REPOSITORY / "benchmarks" / "suite" / "founders.toml")


def test_the_three_errors():
    assert datasets.error("classification", np.array([0, 1, 2, 2]), np.array([0, 1, 2, 0])) == 0.25
    assert datasets.error("regression", np.array([1.0, 7.0]), np.zeros(2)) == 5
    truth = np.array([[1, 1, 2, 0], [1, 0, 0, 0]])
    found = np.array([[1, 0, 2, 0], [1, 0, 0, 0]])
    # The first class has a Dice of 2/3 and 1. The second is in one image alone, and has 1.
    assert datasets.error("segmentation", found, truth) == pytest.approx(1 / 12)
    with pytest.raises(ValueError, match="shape"):
        datasets.error("regression", np.zeros((2, 1)), np.zeros(2))


def runs_of(errors, budget=30):
    """Make rows from each contender's errors, with a row for each data set and a column for each seed."""
    rows = [
        ("a machine", name, contender, budget, seed, error, False, 25.0, 30.0, "")
        for contender, by_set in errors.items()
        for name, by_seed in zip(DATASETS, by_set, strict=False)
        for seed, error in enumerate(by_seed)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def test_the_score_is_the_geometric_mean_over_the_sets_that_both_ran():
    rows = at_budget(runs_of({"new": [[0.1, 0.4], [0.01], [0.3]], "old": [[0.1], [0.08]]}), 30)
    score = compare(rows, "new", "old")
    assert score.ratios == pytest.approx({"cifar": 2, "fashion": 1 / 8})
    assert (score.ratio, score.interval, score.wins, score.seeds) == (pytest.approx(0.5), None, 1, 1)
    assert compare(rows, "old", "new").ratio == pytest.approx(2)
    assert compare(rows, "new", "absent") is None


def test_a_faultless_run_counts_as_half_an_error():
    rows = at_budget(runs_of({"new": [[0.0]], "old": [[1 / DATASETS["cifar"].test]]}), 30)
    assert compare(rows, "new", "old").ratio == pytest.approx(0.5)


def test_the_best_rival_is_chosen_for_each_set_and_budget():
    timed = runs_of({"new": [[0.2], [0.2]], "convnext": [[0.1], [0.8]]})
    runs = pd.concat([timed, runs_of({"forest": [[0.4], [0.4]]}, 0), runs_of({"convnext": [[0.01], [0.01]]}, 120)])
    assert compare(at_budget(runs, 30), "new", BEST_RIVAL).ratios == pytest.approx({"cifar": 2, "fashion": 0.5})


@pytest.mark.parametrize(("sets", "seeds"), [(6, 1), (20, 2)])
def test_the_interval_holds_the_true_ratio(sets, seeds):
    rng, held, widths = np.random.default_rng(0), [], []
    for _ in range(100):
        effects = rng.normal(np.log(0.8), 0.2, (sets, 1))
        new, old = (0.1 * np.exp(each + rng.normal(0, 0.1, (sets, seeds))) for each in (effects, 0))
        rows = runs_of({"new": new, "old": old}).eval("log_error = log(error)")
        low, high = compare(rows, "new", "old").interval
        held.append(low <= 0.8 <= high)
        widths.append(np.log(high / low))
    assert np.mean(held) >= 0.9
    standard_error = np.sqrt((0.2**2 + 2 * 0.1**2 / seeds) / sets)
    assert np.mean(widths) < 1.4 * 2 * 1.96 * standard_error


@dataclass
class Scripted:
    """A contender that runs a line of Python for each seed, and then answers the rare class."""

    lines: dict
    seeds_run: list = field(default_factory=list)
    name, uses_budget = "1234e56", True

    def suits(self, dataset):
        return True

    def run(self, job, log):
        self.seeds_run.append(job.seed)
        job.call([sys.executable, "-c", self.lines.get(job.seed, "")], log)
        np.save(job.predictions, np.ones(job.dataset.test))
        return Outcome(1.0, "")


def test_a_stopped_comparison_resumes_and_a_crash_gets_the_error_of_a_constant(spectra, tmp_path):
    def run(contender):
        Comparison([spectra], [contender], [30], [0, 1, 2], "a machine", tmp_path, tmp_path / "runs.csv").run_missing()
        return contender.seeds_run

    with pytest.raises(KeyboardInterrupt):
        run(Scripted({1: "import signal; signal.raise_signal(signal.SIGTERM)"}))
    assert run(Scripted({2: "1 / 0"})) == [1, 2]
    rows = read_runs(tmp_path / "runs.csv")
    assert rows["error"].tolist() == [0.75, 0.75, 0.25]
    assert rows["failed"].tolist() == [False, False, True]


def test_a_job_has_one_owner_at_a_time(tmp_path):
    with claim(tmp_path) as first, claim(tmp_path) as second:
        assert (first, second) == (True, False)
    with claim(tmp_path) as third:
        assert third


def test_a_commit_and_a_rival_are_scored_on_the_true_targets(spectra, tmp_path):
    (tmp_path / "environments").mkdir()
    (tmp_path / "environments" / "rivals").symlink_to(sys.prefix)
    contenders = [named("HEAD --networks 1"), named("linear"), named("convnext")]
    assert [type(each) for each in contenders] == [Commit, Rival, Rival]
    comparison = Comparison([spectra], contenders, [30], [0], "a machine", tmp_path, tmp_path / "runs.csv")
    comparison.check()
    comparison.run_missing()
    rows = read_runs(tmp_path / "runs.csv")
    assert rows["contender"].tolist() == [contenders[0].name, "linear"]
    assert rows["budget"].tolist() == [30, 0]
    assert not rows["failed"].any() and (rows["error"] < 0.1).all()


def test_the_command_names_what_is_missing(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.suite", "prepare", tmp_path, "--work", tmp_path, "--sets", "leaves"]
    ended = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert ended.returncode == 1 and "leaves needs CharlesXin/Leaf" in ended.stderr
    with pytest.raises(SystemExit, match="neither a commit nor one of the rivals"):
        named("convnxt")


@pytest.fixture
def made_table():
    """Two heads share a pass and err in opposite ways, so that their mean is exact."""

    def entry(name, error, own, shared):
        return Entry(name, 0, own, shared, np.arange(2), np.full(2, error), np.full(2, error))

    entries = [
        entry("high", 2.0, Cost(1, 0), {"pass": Cost(10, 5)}),
        entry("low", -2.0, Cost(1, 0), {"pass": Cost(10, 5)}),
        entry("cheap", 1.0, Cost(7, 1), {}),
        entry("poor", 9.0, Cost(4, 3), {}),
    ]
    return Table("regression", {each.name: each for each in entries}, np.zeros(2), start_up=2.0)


def test_the_best_replay_pays_for_its_members_and_for_a_shared_step_once(made_table):
    assert made_table.best(8) is None
    assert made_table.best(18).weights == {"cheap": 1}
    best = made_table.best(19)
    assert (best.weights, best.seconds, best.validation_loss) == ({"high": 0.5, "low": 0.5}, 19, 0)


def test_a_replay_in_order_pays_for_every_training_and_passes_over_what_does_not_fit(made_table):
    replay = made_table.in_order(["poor", "absent", "high", "cheap"], 15)
    assert (replay.weights, replay.seconds) == ({"cheap": 1}, 2 + 4 + 7 + 1)


def test_a_spectrogram_shows_when_and_how_high():
    times = np.arange(8000)
    signals = np.stack([np.sin(0.2 * times) * (times < 3000), np.sin(2.0 * times) * (times > 5000)]).astype("f4")
    power = np.exp(table.spectrograms(signals))
    assert power.shape == (2, 64, 64)
    bands, frames = power.sum(axis=2).argmax(axis=1), power.sum(axis=1).argmax(axis=1)
    assert bands[0] < 32 < bands[1] and frames[0] < 32 < frames[1]


def test_the_table_is_built_resumed_summarised_and_reported(spectra, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(table, "RUNGS", (table.Rung(1, 1e9), table.Rung(2, 1e9, winners_only=True)))
    table.TableBuilder([spectra], 1, "a machine", tmp_path).build_missing()
    capsys.readouterr()
    table.TableBuilder([spectra], 2, "a machine", tmp_path).build_missing()
    (added,) = capsys.readouterr().out.splitlines()
    assert "scratch" in added and "for 2 s" in added
    stored = Table.read(spectra, "a machine", tmp_path)
    assert {each.family for each in stored.entries.values()} == {"linear", "head", "scratch"}
    assert error_on_test(stored, {"linear": 1.0}, spectra, tmp_path) == 0

    results = tmp_path / "results"
    for _ in range(2):
        summarise([spectra], "a machine", tmp_path, results)
    assert len(pd.read_csv(results / "table.csv")) == len(stored.entries)
    runs = runs_of({"abc1234": [[0.05, 0.2]], "linear": [[0.4]]}).assign(dataset=spectra.name)
    elsewhere = runs_of({"def5678": [[0.1]]}).assign(dataset=spectra.name, machine="another machine")
    pd.concat([runs, elsewhere]).to_csv(results / "runs.csv", index=False)
    write_report(["abc1234", "def5678"], results)
    page = (results / "README.md").read_text()
    assert "| 30 s | best-rival | 0.25 | 1 of 1 | 2 |" in page
    assert "| strawberries | Wrong, % | 5.0, 20.0 | linear 40.0 | 0.0 |" in page
    # That machine has neither rivals nor a table, and borrows none.
    assert page.endswith("| strawberries | Wrong, % | 10.0 |  |\n")
    assert sorted(each.name for each in results.glob("*.png")) == ["errors-1.png", "errors-2.png"]


def test_the_packages_portfolio_and_drift_are_those_that_the_table_gives(tmp_path):
    lines = learn_portfolio(Path(__file__).parents[1] / "results/suite", tmp_path / "portfolio.json")
    assert (tmp_path / "portfolio.json").read_text() == portfolio.FILE.read_text()
    assert lines[-1] == f"The drift between rungs is {Ladder.DRIFT}."


def test_the_portfolio_takes_the_step_that_helps_where_the_first_fails_before_a_near_copy_of_the_first():
    excess = pd.DataFrame({"best": [0, 0, 1], "copy": [0.1, 0.1, 1], "other": [1, 1, 0]})
    assert greedy_order(excess) == ["best", "other", "copy"]
