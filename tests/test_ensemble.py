import numpy as np
import pytest
from helpers import TASK
from sklearn import metrics as reference

from ensemble.combination import COMBINERS
from ensemble.errors import EnsembleError
from ensemble.evaluation import evaluate
from ensemble.pool import Entry, Pool
from ensemble.selection import greedy, top_1x, top_k


def entry(name, fitness, logits=None, training=None, copy_of=None):
    return Entry(name, fitness, "", training or name, lambda split: logits, copy_of)


def ids(ensemble):
    return [member.id for member in ensemble.members]


def test_top_k_takes_one_state_of_each_training_and_no_copies():
    entries = (
        entry("a", 0.7),
        entry("b", 0.9),
        entry("c", 0.8, training="b"),
        entry("d", 1, copy_of="b"),
        entry("e", 0.7),
    )
    pool = Pool(TASK, entries, None, None)
    assert ids(top_k(pool, 3)) == ["b", "a", "e"]
    assert ids(top_1x(pool, 1)) == ["d"]
    with pytest.raises(EnsembleError, match="only 3"):
        top_k(pool, 4)
    with pytest.raises(EnsembleError, match=r"1 retrained copies.*--copies 8"):
        top_1x(pool, 8)


def test_measures_match_values_worked_out_by_hand():
    predictions = {"a": [0, 1, 2, 0], "b": [0, 1, 1, 1], "c": [0, 2, 2, 1]}
    entries = tuple(entry(name, 1, 9 * np.eye(3)[classes]) for name, classes in predictions.items())
    pool = Pool(TASK, entries, None, np.array([0, 2, 2, 2]))
    report = evaluate(pool, top_k(pool, 3), "softmax")
    assert report.disagreement == [[0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    assert (report.diversity, report.pairwise_diversity) == (pytest.approx(1 / 3), 0.5)
    assert (report.test_accuracy, report.union_accuracy, report.validation_accuracy) == (0.5, 0.75, None)


def test_the_combiners_differ_as_they_should():
    def winners(*logits):
        return [int(combine(TASK, np.array(logits)[:, None], [1, 1, 1]).argmax()) for combine in COMBINERS.values()]

    assert list(COMBINERS) == ["softmax", "vote", "logits"]
    assert winners([0.1, 0], [0.1, 0], [0, 9]) == [1, 0, 1]
    assert winners([4, 0], [4, 0], [0, 50]) == [0, 0, 1]
    assert winners([1, 0, 0], [0, 1, 0], [0, 0, 2]) == [2, 2, 2]


def noisy_pool(images, noises, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=images)
    logits = [2 * np.eye(5)[labels] + noise * rng.normal(size=(images, 5)) for noise in noises]
    entries = (entry(f"{n:02d}", (each.argmax(1) == labels).mean(), each) for n, each in enumerate(logits))
    return Pool(TASK, tuple(entries), labels, None)


def test_greedy_keeps_good_networks_and_leaves_poor_ones_out():
    chosen = greedy(noisy_pool(3000, [1.5, 1.5, 1.5, 40, 40]), 8)
    assert sorted(ids(chosen)) == ["00", "01", "02"]
    assert sum(chosen.weights) == pytest.approx(1)


def test_greedy_prefers_a_different_network_to_a_fitter_twin():
    pool = noisy_pool(3000, [1.5, 1.7])
    twins = tuple(entry(f"twin{n}", pool.entries[0].fitness, pool.entries[0].logits("validation")) for n in range(2))
    assert "01" in ids(greedy(Pool(TASK, pool.entries + twins, pool.validation_targets, None), 2))


def test_greedy_does_not_chase_noise_in_a_small_validation_set():
    sizes = [len(greedy(noisy_pool(40, [2] * 20, seed), 8).members) for seed in range(10)]
    assert np.mean(sizes) > 7


def test_greedy_needs_a_shared_split():
    with pytest.raises(EnsembleError, match="top-k"):
        greedy(Pool(TASK, (entry("a", 1),), None, None), 1)


def test_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert TASK.fit_temperature(TASK.link(2 * logits), labels) == pytest.approx(2, rel=0.06)
    assert (
        TASK.calibration_error(TASK.link(logits), labels)
        < 0.015
        < 0.08
        < TASK.calibration_error(TASK.link(2 * logits), labels)
    )
    assert TASK.losses(TASK.link(logits), labels).mean() == pytest.approx(reference.log_loss(labels, TASK.link(logits)))
    assert TASK.metric("balanced_accuracy")(logits, labels) == pytest.approx(
        reference.balanced_accuracy_score(labels, logits.argmax(1))
    )
