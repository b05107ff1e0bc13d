"""The predictor, its controls, the promotions and the trade-off, on simulated workers."""

import statistics
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from simulation import CIFAR, BitStrings, near_six_layers, simulate, timed

from menndl.evolution.plan import Planner
from menndl.evolution.predictor import Observation, Predictor
from menndl.evolution.trained_arms import with_evolved_settings
from menndl.genome.cnn import CnnFamily
from menndl.genome.expression import describe
from menndl.genome.space import Problem, SearchSpace
from menndl.settings import Settings
from menndl.store.trial import Speed

FAST = {"protocol": "fast", "slots": 2}
BITS = {**FAST, "genomes": BitStrings(), "founders": "random"}
GPU = Speed(0.004 / 128, 1 / (2000 * 4.1e9))


def noisy_ones(seed):
    rng = Random(seed)
    return lambda genome: genome.count("1") + rng.gauss(0, 1)


def last_children(history):
    return statistics.mean(each.genome.count("1") for each in list(history.candidates.values())[-10:])


def test_the_predictor_climbs_through_noise_sooner_than_tournaments_or_chance():
    predictor, tournaments, chance = (
        statistics.mean(last_children(simulate(50, noisy_ones(seed), seed=seed, **BITS, **chosen)) for seed in range(3))
        for chosen in ({}, {"predictor": False}, {"strategy": "random"})
    )
    assert predictor - 3 > tournaments > chance + 2


def test_a_lucky_score_does_not_lead_once_its_genome_and_its_like_have_been_seen():
    family, rng, predictor = BitStrings(), Random(0), Predictor(BitStrings(), trades_off=False)
    lucky, *others = (family.sample(rng) for _ in range(60))
    scores = [(lucky, 30), *((each, each.count("1") + rng.gauss(0, 0.5)) for each in [*others, lucky])]
    for number, (genome, score) in enumerate(scores):
        predictor.observe(Observation(str(number), genome, score, 1))
    assert predictor.model.leaders(1)[0].genome.count("1") == max(each.count("1") for each in others) > lucky.count("1")


def test_only_close_rivals_are_trained_again_and_with_new_seeds():
    candidates = simulate(60, noisy_ones(0), **BITS).candidates
    trainings = Counter(each.genome for each in candidates.values())
    repeated = [genome for genome, count in trainings.items() if count > 1]
    assert repeated
    assert min(each.count("1") for each in repeated) > 12
    assert len({each.seed for each in candidates.values()}) == 60


def test_the_predictors_memory_is_bounded_and_keeps_the_best():
    family, rng, predictor = BitStrings(), Random(0), Predictor(BitStrings(), trades_off=False, refit_every=100)
    for number, genome in enumerate(["1" * 24, *(family.sample(rng) for _ in range(1200))]):
        predictor.observe(Observation(str(number), genome, genome.count("1"), 1))
    leaders = predictor.model.leaders(10_000)
    assert (leaders[0].id, len(leaders) <= 320) == ("0", True)


def test_a_resumed_search_proposes_what_an_unbroken_one_does():
    chosen = FAST | {"slots": 1, "population": 5}
    whole, resumed = (
        simulate(20, near_six_layers, history=before, **chosen)
        for before in (None, simulate(13, near_six_layers, **chosen))
    )
    assert dict(resumed.candidates) == dict(whole.candidates)


def test_the_controls_never_breed():
    founders, random = (
        simulate(36, near_six_layers, strategy=name, **FAST).candidates.values() for name in ("founders", "random")
    )
    assert not any(each.parents for each in [*founders, *random])
    assert list(Counter(describe(each.genome) for each in founders).values()) == [3] * 12
    assert len({each.seed for each in founders}) == len({describe(each.genome) for each in random}) == 36


def test_a_wide_first_round_is_mostly_variations_of_the_designs():
    genomes = [each.genome for each in simulate(100, near_six_layers, protocol="fast", slots=100).candidates.values()]
    assert len(set(map(describe, genomes))) == 100
    # A random genome has both of these one time in fifteen.
    assert sum(each.features[0].kind == "whiten" and each.training.optimiser == "muon" for each in genomes) > 80


def phases(history):
    """Give the new genomes of a search with rungs, and the promotions of its top rung."""
    candidates = history.candidates.values()
    top = max(each.rung or 0 for each in candidates)
    return [each for each in candidates if not each.finalist], [
        each for each in candidates if each.finalist and each.rung == top
    ]


def worker_seconds(candidates):
    return sum(each.workers * each.schedule.seconds for each in candidates)


def test_a_long_search_explores_and_then_trains_its_leaders_larger_and_longer():
    history = timed(375, slots=16)
    explored, finalists = phases(history)
    assert len(explored) >= 24 and 4 <= len(finalists) <= 8
    assert history.jobs[0].busy_seconds == pytest.approx(16 * 375, rel=0.01)
    assert worker_seconds(finalists) > 0.3 * 16 * 375
    outcomes = {name: trial.outcome for name, trial in history.trials.items()}
    usual_macs = statistics.median(outcomes[each.id].cost.macs for each in explored)
    assert outcomes[finalists[0].id].cost.macs > 1.5 * usual_macs
    # By the top rung, most new genomes are the best that there is. Varied ones are promoted beside those.
    usual_fitness = statistics.median(outcomes[each.id].fitness for each in explored if each.design is not None)
    for each in finalists:
        while each.finalist:
            each = history.candidates[each.parents[0]]
        assert outcomes[each.id].fitness >= usual_fitness
    assert {bool(each.genome.training.erase) for each in finalists} == {False, True}


def test_a_search_that_is_requeued_on_its_top_rung_does_not_explore_again():
    history = simulate(12, near_six_layers, **FAST)
    explored, finalists = phases(timed(125, slots=16, history=history, spent=250))
    assert (len(explored), worker_seconds(finalists)) == (12, pytest.approx(2000))


@pytest.mark.parametrize(("shape", "classes", "images"), [((3, 32, 32), 10, 45_000), ((3, 224, 224), 1000, 1_276_000)])
def test_size_depth_and_length_keep_growing_with_the_budget(shape, classes, images):
    genomes, grown = CnnFamily(Problem(shape, classes, SearchSpace()), images), []
    for hours in (2, 20, 200):
        # One of eight promotions on the top rung, with 768 workers.
        plan = Planner(Settings(), genomes, images, 768).sized_for(2 / 3 * 3600 * hours * 768 / 8, GPU)
        genome = genomes.limited_to(plan.largest_macs).scale(genomes.reference(), plan.macs, regularise=False)
        assert genomes.express(genome).cost().macs == pytest.approx(plan.macs, rel=0.25)
        grown.append((plan.macs, genome.depth, plan.epochs))
    assert (np.diff(grown, axis=0) >= 0).all() and (np.array(grown[2]) > 1.3 * np.array(grown[0])).all()
    assert grown[1][0] > 4.1e9


def test_a_trade_off_reaches_the_same_fitness_with_cheaper_networks():
    def good_enough(genome):
        return min(0, near_six_layers(genome))

    def cheapest_good(trade_off):
        # One seed's ratio of the two is anywhere from 2 to 35.
        histories = (simulate(50, good_enough, trade_off=trade_off, seed=seed, **FAST) for seed in range(4))
        return statistics.geometric_mean(each.front()[-1][1].cost.macs for each in histories)

    assert cheapest_good("macs") < cheapest_good("none") / 3


def test_promotions_come_from_the_best_descendants_of_different_founders():
    predictor, best = Predictor(BitStrings(), trades_off=False), "1" * 24
    neighbours = [best[:place] + "0" + best[place + 1 :] for place in range(6)]
    other, poor = "0" * 12 + "1" * 12, ["1" * place + "0" * (24 - place) for place in range(10)]
    for score, genome in enumerate([*poor, other, *neighbours, best]):
        predictor.observe(Observation(genome, genome, score, 1))
    assert {each.genome for each in predictor.model.leaders(4)} < {best, *neighbours}
    founders = dict.fromkeys([best, *neighbours], best) | dict.fromkeys([other, *poor], other)
    first, second, *rest = (each.genome for each in predictor.model.varied_leaders(4, founders.get))
    assert second == other
    assert len({first, *rest} & {best, *neighbours}) == 3


def test_of_equally_good_children_the_quicker_to_train_is_chosen():
    family, rng, predictor = BitStrings(), Random(0), Predictor(BitStrings(), trades_off=False)
    for number, genome in enumerate(family.sample(rng) for _ in range(60)):
        predictor.observe(Observation(str(number), genome, genome[1:].count("1"), 1, seconds=1 + 7 * int(genome[0])))
    assert predictor.model.most_promising(["1" + "10" * 11 + "1", "0" + "10" * 11 + "0"]) == 1


@pytest.mark.parametrize(
    ("augment", "epochs", "recipe"),
    [
        ("auto", 2, "lr*1 decay*1 batch128 smooth0.1 flip flip-vertical quarter-turns resize"),
        ("auto", 10, "lr*0.5 decay*1 batch128 smooth0.1 shift0.07 flip flip-vertical quarter-turns resize focus"),
        ("auto", 40, "lr*0.25 decay*1 batch128 smooth0.1 shift0.07 flip flip-vertical quarter-turns focus"),
        ("none", 40, "lr*1 decay*1 batch128 smooth0.1"),
    ],
)
def test_a_founders_recipe_suits_the_length_of_its_training(augment, epochs, recipe):
    genomes = replace(CIFAR, problem=replace(CIFAR.problem, space=Settings(augment=augment).searched_space()))
    assert genomes.describe(next(genomes.designs(2e7, epochs, timed=True))).endswith(f"| muon {recipe}")


def test_a_promotion_keeps_what_evolved_and_takes_the_rest_from_the_design_for_its_length():
    short, long = (next(CIFAR.designs(2e7, epochs, timed=True)).training for epochs in (2, 10))
    evolved = with_evolved_settings(long, short, replace(short, learning_rate=2, mix=0.2))
    assert evolved == replace(long, learning_rate=2 * long.learning_rate, mix=0.2) and evolved.shift > short.shift
