"""The whole scheduler on a fake clock, with workers that replay the losses and costs of the suite's table."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import OnFakeClock

from menndl.evolution import portfolio
from menndl.evolution.arms import Arm, chances
from menndl.evolution.assembly import SearchJob
from menndl.evolution.budget import BudgetAccount
from menndl.evolution.master import Master
from menndl.evolution.workers import Probe
from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem, spectrogram_problem
from menndl.genome.transfer import HeadFamily, exact_head_macs
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.journal import Began, Budget, Ended
from menndl.store.trial import FINE_TUNES, FROM_SCRATCH, HEADS, Failure, Pace, Speed, Success, Trial
from menndl.support.signals import StopRequest

# For some sets of the table: the shape of an example, the outputs, and the labelled and the test examples.
SETS = {
    "cifar": ((3, 32, 32), 10, 50_000, 10_000),
    "eurosat": ((3, 64, 64), 10, 2000, 3000),
    "leaves": ((1, 128, 128), 99, 396, 594),
    "xrays": ((1, 28, 28), 2, 2428, 468),
    "ecg": ((1, 900), 4, 1500, 1500),
    "sounds": ((1, 55_125), 10, 240, 160),
    "gestures": ((8, 52), 7, 4000, 4000),
}


@cache
def table():
    return pd.read_csv(Path(__file__).parents[1] / "results/suite/table.csv")


@cache
def seconds_per_mac():
    """The median cost of a frozen pass of ConvNeXt-Atto at 128 pixels, over the sets above."""
    rows = table().query("recipe == 'head atto 128px every stage' and dataset in @SETS")
    examples = rows.dataset.map(lambda name: sum(SETS[name][2:]))
    return float((rows.shared_seconds / examples).median()) / 0.18e9


def loss_in_table(dataset, genome, seconds):
    """Give a head the loss of the table's nearest in cost, and a training that of its arm's best at its length."""
    rows = table()[table().dataset == dataset]
    is_on_spectrograms = genome.spectrogram or (
        len(SETS[dataset][0]) == 2 and genome.trunk and genome.trunk.is_pretrained
    )
    rows = rows[rows.recipe.str.endswith("on spectrograms") == bool(is_on_spectrograms)]
    rows = rows[rows.recipe.str.startswith({"cnn": "scratch"}.get(genome.family, genome.family))]
    if rows.empty:
        return 10.0
    if genome.is_frozen:
        by_cost = rows.groupby("shared_seconds").validation_loss.min().cummin()
        return float(by_cost.iloc[np.abs(np.log(by_cost.index + 0.1) - math.log(seconds)).argmin()])
    by_length = rows.groupby("length").validation_loss.min()
    return float(np.interp(math.log(seconds), np.log(by_length.index), by_length))


@dataclass
class Weights:
    """Backbones that arrive at a time of the fake clock."""

    world: "World"
    named: None = None
    is_wanted: bool = False

    @property
    def is_downloading(self):
        return self.is_wanted and self.world.now < self.world.download_seconds

    def can_be_had(self, source):
        return True

    def fetch(self, backbone, wait):
        self.is_wanted = True
        return not self.is_downloading


@dataclass
class World(OnFakeClock):
    """Workers on which scoring and a first step cannot be cut short. `handicaps` multiply a family's losses."""

    dataset: str = "eurosat"
    slots: int = 2
    sizes: tuple = ()
    speed: float = 1.0
    handicaps: dict = field(default_factory=dict)
    download_seconds: float = 0.0
    slowness: dict = field(default_factory=dict)
    free_bytes: int = 2**33
    now: float = 0.0
    most_trainers, on_gpus = 1, False

    def __post_init__(self):
        self.shape, self.outputs, self.labelled, self.tests = self.sizes or SETS[self.dataset]
        self.validated = min(5000, math.ceil(self.labelled / 10))
        self.stop, self._running, self._passes, self._spent, self.probes = StopRequest(), [], {}, {}, []

    def search(self, seconds, history=None, **chosen):
        history, own, began = history or History(), Settings(seed=0, **chosen), self.now
        self.problem = problem = Problem(self.shape, self.outputs, own.searched_space())
        self.heads, training = HeadFamily(problem, self.labelled), self.labelled - self.validated
        spectrograms = spectrogram_problem(self.shape, self.outputs, own.searched_space())
        job = SearchJob(
            own,
            CnnFamily(problem, training),
            training,
            self.validated,
            self.tests,
            history,
            BudgetAccount(Budget(seconds), history),
            portfolio.portfolio_for(problem.dims, problem.has_spectrograms),
            trunks=(self.heads, Weights(self)) if own.may_use_pretrained else None,
            on_spectrograms=CnnFamily(spectrograms, training) if problem.has_spectrograms else None,
            members=lambda: [each.id for each in best_first(history)[:2]],
        )
        history.apply(Began(began, "search", Budget(seconds), self.slots, "", 0))
        job.run(Master(Path(), self, history.apply, lambda: self.now), began)
        history.apply(Ended(self.now, True))
        return history

    def answer(self, slot, request):
        slowness = self.slowness.get(slot, 1) / self.speed
        return self._probe(request, slowness) if isinstance(request, Probe) else self._train(request, slowness)

    def forward_seconds(self, genome, slowness=1):
        macs = self.heads.work(genome.trunk) if genome.trunk else self.problem.cost(genome).macs
        return slowness * seconds_per_mac() * macs

    def _probe(self, probe, slowness):
        self.probes.append((self.now, probe))
        networks = probe.small, probe.large
        points = [(self.problem.cost(each).macs, 3 * self.forward_seconds(each, slowness)) for each in networks]
        seconds = sum(max(probe.seconds, 3 * probe.large.training.batch_size * each) for _, each in points)
        return seconds, replace(Speed.through(*points), device=f"kind {slowness:g}", free_bytes=self.free_bytes)

    def _train(self, assignment, slowness):
        candidate, left, team = (
            assignment.candidate,
            assignment.time_left,
            assignment.seat.size if assignment.seat else 1,
        )
        genome, schedule = candidate.genome, candidate.schedule
        forward = self.forward_seconds(genome, slowness)
        tested = 0 if schedule.skips_test_set else self.tests
        if genome.is_frozen:
            # Workers that come to a pass in time share it evenly.
            whole = (self.labelled + tested) * forward
            ends = self._passes.setdefault(
                (genome.trunk.source, genome.trunk.side), self.now + whole / max(team, min(self.slots, 2))
            )
            fit = min(schedule.seconds, slowness * seconds_per_mac() / 2 * exact_head_macs(self.labelled))
            seconds, learnt, steps = min(max(0, ends - self.now), max(0, left - fit)) + fit, whole, 0
            pace = Pace(forward, forward)
        else:
            step = 3 * forward * genome.training.batch_size * candidate.folds / team
            scoring = (self.validated + tested) * forward * candidate.folds / team
            learning = max(step, min(min(schedule.seconds, left) - scoring, schedule.steps * step))
            seconds, learnt, steps = learning + scoring, learning * team / slowness, round(learning / step)
            pace = Pace(3 * forward, forward)
        if candidate.start:
            learnt, steps = learnt + self._spent[candidate.start.network], steps + candidate.start.steps
        self._spent[candidate.id] = learnt
        loss = loss_in_table(self.dataset, genome, learnt) * self.handicaps.get(genome.family, 1)
        is_whole = genome.trunk is not None or genome.spectrogram
        outcome = Success(-loss, -loss, steps, self.problem.cost(genome), "", loss=loss, pretrained=is_whole, pace=pace)
        return seconds, Trial(candidate.id, "", "", seconds, outcome)


def best_first(history):
    return [candidate for candidate, _ in sorted(history.trained(), key=lambda pair: pair[1].loss)]


def shares(history):
    seconds = dict.fromkeys((HEADS, FINE_TUNES, FROM_SCRATCH), 0.0)
    for trial in history.trials.values():
        seconds[history.arm_of(trial)] += trial.worker_seconds
    return {arm: own / sum(seconds.values()) for arm, own in seconds.items()}


@settings(max_examples=20)
@given(
    shape=st.sampled_from(
        [(1, 40), (12, 2000), (1, 8, 8), (3, 32, 32), (3, 200, 300), (1, 2048, 2048), (1, 32, 32, 32)]
    ),
    labelled=st.sampled_from([60, 600, 3900, 20_000]),
    slots=st.sampled_from([1, 2, 5]),
    seconds=st.sampled_from([15, 30, 60]),
    winner=st.sampled_from(["cnn", "head", "fine-tune"]),
    rungs=st.booleans(),
)
def test_any_search_ends_within_its_time_with_a_network(shape, labelled, slots, seconds, winner, rungs):
    # No budget can be kept that does not pay for scoring the examples once.
    labelled = min(labelled, max(60, int(seconds * 2e7 / math.prod(shape))))
    world = World(
        "ecg" if len(shape) == 2 else "xrays", slots, (shape, 10, labelled, labelled // 4), handicaps={winner: 0.3}
    )
    history = world.search(seconds, finals=rungs)
    assert world.now <= seconds
    assert history.best() and not history.failures()


@pytest.mark.parametrize("dataset", SETS)
def test_four_times_the_time_is_never_worse_and_ends_near_the_tables_best(dataset):
    short, long = (World(dataset, slots=1).search(seconds) for seconds in (45, 180))
    losses = [min(success.loss for _, success in each.trained()) for each in (short, long)]
    affordable = table().query("dataset == @dataset and seconds <= 70")
    assert losses[1] <= 1.02 * losses[0]
    assert losses[1] <= 1.1 * affordable.validation_loss.min()


def test_each_rung_is_three_times_as_long_and_the_last_goes_to_the_winner_of_the_one_below():
    history = World("cifar", slots=1).search(1200)
    rungs = history.plan.rungs
    assert [each.number for each in rungs] == [1, 2, 3, 4]
    assert [later.seconds / each.seconds for each, later in pairwise(rungs[1:])] == pytest.approx([3, 3], rel=0.35)
    assert set(rungs[0].shares) >= {portfolio.FINE_TUNES, portfolio.FROM_SCRATCH}
    assert rungs[-1].shares == {portfolio.FINE_TUNES: 1.0}
    top = [each for each in history.candidates.values() if each.rung == 3]
    assert top[0].finalist and history.candidates[top[0].parents[0]].rung == 2


@pytest.mark.parametrize(("family", "arm"), [("cnn", FROM_SCRATCH), ("head", HEADS), ("fine-tune", FINE_TUNES)])
def test_most_of_the_time_goes_to_the_arm_that_wins(family, arm):
    spent = shares(World("eurosat", sizes=((3, 64, 64), 10, 2000, 200), handicaps={family: 0.1}).search(240))
    assert spent[arm] > 0.6


def test_fewer_validation_examples_leave_an_arm_that_is_behind_a_better_chance():
    leader, other, untried = (Arm(name, None) for name in "abc")
    few, many = (chances({leader: 0.2, other: 0.3, untried: math.inf}, validated) for validated in (10, 5000))
    assert untried not in few and sum(few.values()) == pytest.approx(1)
    assert 0.05 < many[other] < 0.1 < 0.25 < few[other] < 0.5


def test_heads_that_gain_nothing_from_a_larger_pass_make_way_for_a_training_that_is_a_little_behind(monkeypatch):
    usual = loss_in_table

    def with_steady_heads(dataset, genome, seconds):
        return 0.125 if genome.is_frozen else usual(dataset, genome, seconds)

    monkeypatch.setitem(globals(), "loss_in_table", with_steady_heads)
    history = World("eurosat", slots=1, sizes=((3, 64, 64), 10, 2000, 200), speed=0.4).search(240)
    assert best_first(history)[0].genome.is_frozen
    assert history.plan.rungs[-1].shares[portfolio.FINE_TUNES] > 0.5


@pytest.mark.parametrize(("dataset", "seconds", "folds"), [("eurosat", 3600, 1), ("sounds", 1200, 5)])
def test_fine_tunes_are_bred_cheaply_and_the_winner_so_far_is_promoted_first(dataset, seconds, folds):
    history = World(dataset).search(seconds)
    tuned = [each for each in history.candidates.values() if each.genome.family == "fine-tune"]
    children = [each for each in tuned if each.mutations]
    first_on_top = next(each for each in tuned if each.rung == 3)
    assert len(children) >= 10
    assert statistics.median(each.folds for each in children) == folds
    assert max(each.planned_seconds for each in children) < first_on_top.planned_seconds / 3
    earlier = [each for each in best_first(history) if each in tuned and each.rung < 3]
    assert first_on_top.genome.trunk.cut == earlier[0].genome.trunk.cut


def test_only_the_promotions_of_the_top_rung_score_the_test_set_and_time_is_left_for_the_other_members():
    world = World("leaves", slots=1)
    history = world.search(120)
    top = len(history.plan.rungs) - 1
    assert top and all(each.schedule.skips_test_set for each in history.candidates.values() if each.rung < top)
    assert not all(each.schedule.skips_test_set for each in history.candidates.values())
    untested = [each for each in best_first(history)[:2] if each.schedule.skips_test_set]
    assert world.now + max([0, *(world.tests * world.forward_seconds(each.genome) for each in untested)]) < 115


def test_an_extended_search_goes_on_from_the_weights_of_its_best_network():
    world = World("cifar", slots=1)
    history = world.search(40)
    for seconds in (70, 100):
        best, known = best_first(history)[0], set(history.candidates)
        new = [each for each in world.search(seconds, history).candidates.values() if each.id not in known]
        assert new[0].start.network == best.id
    assert len({each.training_id for each in history.candidates.values() if each.arm == FINE_TUNES}) == 1


def test_a_long_search_of_small_data_breeds_on_its_lower_rungs_and_names_the_mutations():
    history = World("ecg", slots=1, sizes=((1, 100), 4, 500, 100)).search(120, pretrained="none")
    children = [each for each in history.candidates.values() if each.parents and not each.finalist]
    assert len(children) > 10 and min(each.rung for each in children) < len(history.plan.rungs) - 1
    assert Counter(bool(each.mutations) for each in children)[True] > len(children) / 2


def test_the_plan_is_stored_with_the_speed_of_each_kind_of_device_as_measured_together():
    world = World(slots=4, slowness={3: 5})
    plan = world.search(120).plan
    assert [at for at, _ in world.probes[:4]] == [0] * 4
    assert plan.speeds["kind 1"] == pytest.approx(5 * plan.speeds["kind 5"], rel=0.01)


def test_a_larger_budget_buys_larger_backbones():
    def largest_pass(seconds):
        history = World("leaves", handicaps={"head": 0.1}).search(seconds)
        return max((each.seconds for each in history.plan.passes), default=0)

    assert 0 == largest_pass(1) < largest_pass(30) < largest_pass(200)


def test_workers_train_while_a_backbone_downloads_and_use_it_once_it_is_there():
    world = World(download_seconds=30)
    history = world.search(240)
    assert history.jobs[0].busy_seconds > 0.9 * 2 * world.now
    assert shares(history)[FINE_TUNES] > 0.6


def test_huge_images_are_timed_small_and_no_network_is_planned_that_lacks_memory():
    world = World(sizes=((3, 2048, 2048), 10, 200, 0), free_bytes=2**29, handicaps={"fine-tune": 0.1})
    history = world.search(3000)
    assert world.probes[0][1].large.shrink == 16
    for each in history.candidates.values():
        # An image is shrunk as it is read.
        activations = world.problem.cost(each.genome).activations - math.prod(world.shape)
        assert 4 * each.genome.training.batch_size * activations < 2**29


def test_a_backbone_that_a_worker_cannot_run_is_left_out(caplog):
    class Cramped(World):
        def answer(self, slot, request):
            if isinstance(request, Probe) or not request.candidate.genome.trunk:
                return super().answer(slot, request)
            return 1, Trial(request.candidate.id, "", "", 1, Failure("out of memory", "a traceback", "candidate"))

    history = Cramped(slots=1).search(120)
    failed = [history.candidates[trial.id].genome.trunk.source for trial, _ in history.failures()]
    assert "left out: out of memory" in caplog.text
    assert len(failed) == len(set(failed)) and shares(history)[FROM_SCRATCH] > 0.9


def test_one_quick_worker_fine_tunes_dinov2_too_and_lets_large_images_keep_their_size():
    world = World(
        slots=1, sizes=((3, 400, 400), 10, 2000, 500), speed=100, handicaps={"fine-tune": 0.1}, free_bytes=2**36
    )
    trunks = [each.genome.trunk for each in world.search(3000).candidates.values() if each.arm == FINE_TUNES]
    assert {each.architecture for each in trunks} >= {"convnext_tiny", "dinov2_base"}
    assert 224 < max(each.side for each in trunks) <= 400


def test_a_trial_of_heads_is_small_enough_to_be_run_on_a_large_test_set_after_all():
    world = World("leaves", slots=1, sizes=((3, 100, 100), 10, 100, 2000))
    history = world.search(120)
    trials = [each for each in history.candidates.values() if each.arm == HEADS and each.rung == 0]
    assert 0 < max(world.tests * world.forward_seconds(each.genome) for each in trials) < history.plan.rungs[0].seconds
