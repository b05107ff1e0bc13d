"""The real master loop and search, on simulated workers and a simulated clock."""

import heapq
import statistics
from random import Random

import pytest
from helpers import RELU, conv, genome_of
from simulation import CIFAR, CORE, BitStrings, near_six_layers, simulate, timed

from menndl import MenndlError
from menndl.evolution.assembly import breeding_alone
from menndl.evolution.plan import Planner, TimeLimit
from menndl.evolution.population import Individual, Population
from menndl.genome.expression import describe
from menndl.genome.space import SearchSpace
from menndl.settings import Settings
from menndl.store.history import History


def test_evolution_climbs():
    history = simulate(200, near_six_layers, population=20)
    fitnesses = [success.fitness for _, success in history.trained()]
    assert max(fitnesses) == 2
    assert statistics.mean(fitnesses[-50:]) > statistics.mean(fitnesses[:20]) + 1.5
    assert {len(candidate.parents) for candidate in history.candidates.values()} == {0, 1, 2}
    assert max(candidate.generation for candidate in history.candidates.values()) == 9


def test_evolution_needs_only_the_genome_interface():
    def ones(genome):
        return genome.count("1")

    assert simulate(120, ones, genomes=BitStrings(), protocol="fast", population=16).best()[1].fitness >= 23
    assert len(timed(3, ones, genomes=BitStrings(), slots=1, finals=False).trials) == 2


def test_children_that_inherit_belong_to_their_founders_lineage_even_across_a_resume():
    always = {"protocol": "fast", "inherit": "always", "slots": 1, "population": 4, "predictor": False}
    history = simulate(40, near_six_layers, history=simulate(20, near_six_layers, **always), **always)
    for each in history.candidates.values():
        assert each.training_id == (history.candidates[each.start.network].training_id if each.start else each.id)
        assert history.inherited_lineages().get(each.id, each.id) == each.training_id
    assert len({each.training_id for each in history.candidates.values()}) == 4


def test_no_genome_is_tried_twice_even_across_a_resume():
    history = simulate(150, near_six_layers, history=simulate(75, near_six_layers))
    assert len({describe(candidate.genome) for candidate in history.candidates.values()}) == 150


def test_no_worker_waits_for_a_slow_one():
    history = simulate(41, near_six_layers, lambda candidate: 40 if candidate.id.endswith("000000") else 1, slots=2)
    assert history.jobs[0].seconds == 40


def test_failures_never_rank_and_do_not_count_towards_the_budget():
    history = simulate(60, lambda genome: None if genome.readout == "flatten" else -5.0, slots=1)
    failed = {trial.id for trial, _ in history.failures()}
    assert failed
    assert len(list(history.trained())) == 60
    assert history.best()[0].id not in failed
    assert not failed & {parent for candidate in history.candidates.values() for parent in candidate.parents}


def test_a_search_in_which_everything_fails_stops_with_the_cause():
    with pytest.raises(MenndlError, match=r"in a row.*broken"):
        simulate(1000, lambda genome: None)


def test_slots_that_keep_failing_are_retired_and_the_rest_go_on():
    history = simulate(20, near_six_layers, broken={0, 1, 3})
    assert (len(list(history.trained())), len(history.failures()) + len(history.retried)) == (20, 15)
    assert {each.slot for each in history.jobs[0].retired} == {0, 1, 3}
    with pytest.raises(MenndlError, match=r"in a row.*bad GPU"):
        simulate(1000, near_six_layers, broken=range(4))


def test_a_used_up_space_ends_the_search():
    single = {"kernel": [3], "stride": [1], "readout": ["mean"], "optimiser": ["sgd"], "learning_rate": [1]}
    space = SearchSpace(
        layers=[], max_convolutions=1, channels=[8, 16], weight_decay=[0], label_smoothing=[0], **single
    )
    assert len(simulate(10, near_six_layers, space=space).trials) == 2


def share_of_slow_lineage(seed, workers=16):
    """Two lineages of equal fitness, one ten times slower than the other."""
    rng, population, running, born = Random(seed), Population(20, workers), [], []
    slow, fast = genome_of(conv(8), RELU, conv(8)), genome_of(conv(8))
    now = 0.0
    for birth in range(400):
        if len(running) == workers:
            now, finished = heapq.heappop(running)
            population.report(finished, rng.random())
        genome = (slow, fast)[birth % 2] if birth < 48 else population.choose(rng).genome
        population.born(Individual(str(birth), genome))
        heapq.heappush(running, (now + rng.uniform(0.8, 1.2) * (10 if genome is slow else 1), str(birth)))
        born.append(genome is slow)
    return statistics.mean(born[-100:])


def test_quick_networks_do_not_take_over_by_returning_first():
    assert 0.38 < statistics.mean(map(share_of_slow_lineage, range(150))) < 0.62


def test_the_paper_protocol_keeps_to_the_slides():
    candidates = simulate(150, near_six_layers, inherit="always").candidates.values()
    assert {(each.genome.training.batch_size, each.genome.training.shift) for each in candidates} == {(64, 0)}
    assert not any(each.genome.training.flip or each.start for each in candidates)
    assert sum(each.generation == 0 for each in candidates) == 45


def test_augment_none_rules_out_shifts_and_flips():
    candidates = simulate(40, near_six_layers, protocol="fast", augment="none").candidates.values()
    assert {(each.genome.training.shift, each.genome.training.flip) for each in candidates} == {(0, False)}


@pytest.mark.parametrize("slots", [1, 2, 3, 4])
@pytest.mark.parametrize("seconds", [1, 5, 100, 1000])
def test_timed_trainings_fill_the_budget_and_end_on_it(seconds, slots):
    history = timed(seconds, slots=slots, finals=False, predictor=slots == 2)
    job = history.jobs[0]
    assert job.seconds == pytest.approx(seconds)
    assert job.busy_seconds == pytest.approx(slots * seconds)
    assert len(history.trials) >= (2 if seconds < 100 else 4)


def test_more_time_buys_more_and_larger_networks_and_more_workers_larger_teams():
    def plan(seconds, workers):
        return Planner(Settings(), CIFAR, 45_000, workers).plan(0, None, TimeLimit(seconds, CORE))

    short, long, wide = plan(300, 2), plan(30_000, 2), plan(300, 1000)
    assert short.networks <= 4 < long.networks
    assert short.macs < long.macs
    assert short.epochs < long.epochs
    assert (wide.networks, wide.team) == (8, 125) and wide.macs > 10 * short.macs and wide.epochs > 10 * short.epochs


def test_a_budget_that_scoring_would_eat_trains_one_network_to_a_worker():
    tight, roomier = (
        Planner(Settings(), CIFAR, 45_000, 1).plan(0, None, TimeLimit(seconds, CORE, 15_000)) for seconds in (60, 400)
    )
    assert (tight.networks, roomier.networks) == (1, 2)


@pytest.mark.parametrize("augment", ["auto", "none"])
@pytest.mark.parametrize("slots", [1, 2])
def test_a_longer_budget_never_gets_fewer_networks(slots, augment):
    planner = Planner(Settings(augment=augment), CIFAR, 45_000, slots)
    plans = [planner.plan(0, None, TimeLimit(seconds, CORE, 15_000)) for seconds in range(100, 6000, 150)]
    assert plans[0].networks <= 2 and plans[-1].networks >= 4
    assert [plan.networks for plan in plans] == sorted(plan.networks for plan in plans)


@pytest.mark.parametrize(("scored", "starts"), [(0, True), (15_000, False)])
def test_no_training_starts_that_could_not_be_scored_in_time(scored, starts):
    search, _ = breeding_alone(
        Planner(Settings(seed=0, finals=False), CIFAR, 45_000, 2), History(), None, TimeLimit(40, CORE, scored)
    )
    assert search.ask(time_left=40)
    assert (search.ask(time_left=5) is not None) == starts
