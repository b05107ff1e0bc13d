"""A real search with rungs: its promotions, its test logits, its spectrograms and its report."""

import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import NORM, RELU, conv, genome_of, stored
from simulation import near_six_layers, simulate

import menndl
from ensemble.pool import Entry, Pool
from menndl import MenndlError
from menndl.analysis import scoring_test_set
from menndl.genome.changes import changes
from menndl.genome.genes import Gene
from menndl.nn.signal_modules import LogSpectrogram
from menndl.report.evolution import family_tree, mutation_gains
from menndl.store.history import load_history
from menndl.store.network_file import drop_weights, read_weights
from menndl.store.run import Run
from menndl.store.trial import Schedule, Start
from menndl.training.trials import TrialRunner

HERE = {"debug": True, "quiet": True, "device": "cpu", "seed": 0}


@pytest.fixture(scope="session")
def timed_run(shared, digits_file):
    def with_rungs(folder):
        return menndl.fit(digits_file, folder, time=16, **HERE)

    return shared(with_rungs)


def untested(run):
    return [name for name, network in stored(run).items() if "test" not in network]


def test_a_timed_fit_promotes_and_reports_the_test_score_that_its_model_has(timed_run, digits):
    run, report = timed_run
    networks = menndl.networks(run)
    assert networks.rung.nunique() == len(menndl.status(run).plan.rungs) > 1
    assert networks.finalist[networks.rung == networks.rung.max()].any()
    predicted = menndl.load_model(run / "model.h5").predict(digits["x_test"])
    assert np.mean(predicted == digits["y_test"]) == report.test_accuracy > 0.9
    assert not set(untested(run)) & set(report.members)
    assert "The family tree" in (run / "report.html").read_text()


@pytest.fixture
def with_an_untested_network(timed_run, tmp_path):
    """A copy of that run, and the id of one more network in it that has skipped the test set."""
    run = shutil.copytree(timed_run[0], tmp_path / "run")
    parent = load_history(Run(run)).best()[0]
    name = f"{parent.id.partition('-')[0]}-000999"
    candidate = replace(parent, id=name, training_id=name, start=None, schedule=Schedule(40, skips_test_set=True))
    TrialRunner(Run(run), torch.device("cpu")).train_and_store(candidate, 0, None)
    assert name in untested(run)
    return run, name


def test_test_logits_are_computed_when_they_are_needed_and_then_kept(with_an_untested_network, digits):
    run, name = with_an_untested_network
    before = stored(run)[name]
    report = menndl.ensemble(run, network=name)
    after = stored(run)[name]
    np.testing.assert_allclose(
        after["test"], menndl.load_model(after["path"]).member_logits(digits["x_test"])[0], atol=1e-4
    )
    np.testing.assert_array_equal(after["validation"], before["validation"])
    assert np.mean(after["test"].argmax(1) == digits["y_test"]) == report.test_accuracy
    assert not menndl.verify(run).damaged
    shutil.rmtree(run / "cache")
    assert menndl.ensemble(run, network=name).test_accuracy == report.test_accuracy


def test_a_run_that_cannot_be_written_to_is_still_tested(with_an_untested_network, monkeypatch):
    run, name = with_an_untested_network

    def refuse(path, logits):
        raise PermissionError(path)

    with monkeypatch.context() as read_only:
        read_only.setattr(scoring_test_set, "add_test_logits", refuse)
        accuracy = menndl.ensemble(run, network=name).test_accuracy
    assert name in untested(run)
    assert accuracy == menndl.ensemble(run, network=name).test_accuracy


def test_a_network_is_never_tested_on_a_changed_copy_of_the_data(with_an_untested_network):
    run, name = with_an_untested_network
    images = np.load(run / "cache/test.npy")
    np.save(run / "cache/test.npy", images[::-1])
    with pytest.raises(MenndlError, match=r"test\.npy"):
        menndl.ensemble(run, network=name)
    assert name in untested(run)


def test_an_untested_network_without_weights_is_refused_with_the_cause(with_an_untested_network):
    run, name = with_an_untested_network
    drop_weights(Run(run).network(name))
    with pytest.raises(MenndlError, match="before it was run on the test set"):
        menndl.ensemble(run, network=name)


def test_of_a_training_and_its_continuation_the_lower_loss_counts_and_not_the_luckier_accuracy():
    first = Entry("a", 0.95, "", "a", None, loss=0.3)
    second = Entry("b", 0.94, "", "a", None, loss=0.2)
    assert Pool(None, (first, second), None, None).ranking() == [first]
    assert [each.id for each in Pool(None, (first, replace(second, continues=True)), None, None).ranking()] == ["b"]


@pytest.mark.parametrize("length", [512, 8000, 55_125])
def test_a_spectrogram_shows_a_tone_at_its_frequency_and_its_time_whatever_its_loudness(length):
    times = torch.arange(length)
    low, high = (torch.sin(2 * torch.pi * cycles * times) for cycles in (0.05, 0.3))
    signal = torch.where(times < length / 2, low, high)[None, None, None]
    spectrogram = LogSpectrogram((1, length), 64)
    image = spectrogram(signal)[0, 0]
    # Band b begins at (5 ** (b / 64) - 1) / 8 cycles a sample.
    expected = [64 * np.log(1 + 8 * cycles) / np.log(5) for cycles in (0.05, 0.3)]
    assert [image[:, column].argmax().item() for column in (16, 48)] == pytest.approx(expected, abs=1.5)
    torch.testing.assert_close(spectrogram(np.exp(2) * signal)[0, 0], image + 1, atol=1e-2, rtol=0)
    assert spectrogram(0 * signal).isfinite().all()


@pytest.fixture(scope="session")
def chirps(shared, backbone):
    """A run on noisy sweeps of frequency, whose class is whether they rise, and its test signals."""

    def on_spectrograms(folder):
        rng, labels, times = np.random.default_rng(0), np.arange(200) % 2, np.linspace(0, 1, 1024)
        frequencies = rng.uniform(0.1, 0.3, (200, 1)) + 0.15 * (labels[:, None] - 0.5) * (2 * times - 1)
        signals = (np.sin(2 * np.pi * frequencies.cumsum(1)) + rng.normal(0, 1, frequencies.shape)).astype("f4")
        np.savez(
            folder / "chirps.npz",
            x_train=signals[:160],
            y_train=labels[:160],
            x_test=signals[160:],
            y_test=labels[160:],
        )
        (config := folder / "brief.toml").write_text(
            "epochs = 4\nsimple_models = false\n[space]\nmax_macs = 60_000_000\n"
        )
        menndl.search(folder / "chirps.npz", folder / "run", networks=11, pretrained=backbone, config=config, **HERE)
        return signals[160:]

    folder, signals = shared(on_spectrograms)
    return folder / "run", signals


def network_with(run, *words):
    descriptions = menndl.networks(run).set_index("id").description
    return next(name for name, text in descriptions.items() if all(word in text for word in words))


@pytest.mark.parametrize("words", [("spectrogram ",), ("convnext", "kernel-ridge"), ("fine-tune",)], ids=" ".join)
def test_networks_on_spectrograms_learn_and_take_the_signal_itself(chirps, words, tmp_path):
    run, signals = chirps
    name = network_with(run, *words)
    assert menndl.ensemble(run, network=name, out=tmp_path / "model.h5").test_accuracy >= 0.9
    model = menndl.load_model(tmp_path / "model.h5")
    np.testing.assert_allclose(model.member_logits(signals)[0], stored(run)[name]["test"], atol=0.01)


def test_a_model_on_spectrograms_exports_merges_explains_and_says_so(chirps, tmp_path):
    run, signals = shutil.copytree(chirps[0], tmp_path / "run"), chirps[1]
    menndl.ensemble(run, network=network_with(run, "spectrogram "), out=(model := run / "model.h5"))
    session = onnxruntime.InferenceSession(menndl.export(model, tmp_path / "model.onnx"))
    [exported] = session.run(None, {"images": signals[:, None]})
    np.testing.assert_allclose(exported, menndl.load_model(model).predict_proba(signals), atol=1e-3)
    np.save(tmp_path / "signals.npy", signals[:2])
    assert len(menndl.explain(model, tmp_path / "signals.npy", out=tmp_path / "explained")) == 2
    assert "on log spectrograms" in menndl.report(run).read_text()
    assert menndl.supermodel(run, tmp_path / "merged.h5", k=8, quiet=True).test_accuracy >= 0.9


def test_a_fine_tune_goes_on_from_its_parents_weights_at_a_larger_size(chirps, tmp_path):
    run = Run(shutil.copytree(chirps[0], tmp_path / "run"))
    parent = load_history(run).candidates[network_with(run.folder, "fine-tune")]
    larger = replace(parent.genome, trunk=replace(parent.genome.trunk, side=parent.genome.trunk.side + 32))
    start = Start(parent.id, None, 100, learning_rate=1e-6)
    heir = replace(parent, id="a-000099", genome=larger, schedule=Schedule(1), start=start)
    TrialRunner(run, torch.device("cpu")).train_and_store(heir, 0, None)
    before, after = (read_weights(run.network(each.id)) for each in (parent, heir))
    assert np.abs(before["classifier.weight"]).max() > 0
    for name in (each for each in before if not each.startswith("head_norm")):
        np.testing.assert_allclose(after[name], before[name], atol=1e-5, err_msg=name)


def test_mutations_are_named_by_what_changed():
    parent = genome_of(conv(16), NORM, RELU)
    first, norm, _ = parent.features
    child = parent.with_gene(first.having(channels=32, dilation=2)).without(norm)
    child = replace(child, head=(Gene(9, "dropout", {"dropout": 0.1}),), training=replace(child.training, average=True))
    assert changes(parent, parent) == ()
    assert set(changes(parent, child)) == {
        "channels up",
        "dilation up",
        "removed norm",
        "added dropout",
        "with weight averaging",
    }


def test_the_report_finds_the_mutation_that_gains_and_draws_every_members_ancestors():
    history = simulate(150, near_six_layers, protocol="fast", slots=1, founders="random", predictor=False)
    for name, trial in history.trials.items():
        # Only convolutions matter, and each one halves the loss.
        loss = 0.5 ** history.candidates[name].genome.count("conv")
        history.trials[name] = replace(trial, outcome=replace(trial.outcome, loss=loss))
    best, *_, worst = mutation_gains([history])
    assert best.change == -0.5 and best.name.startswith("added") and best.better > best.children / 2
    assert worst.change == 1 and worst.name.startswith("removed")
    last = list(history.trials)[-1]
    tree = {each.id: each for each in family_tree(history, [last])}
    assert tree[last].is_member and len(tree) == 150
    for each in tree.values():
        assert each.parent == next(iter(history.candidates[each.id].parents), None)
        assert each.depth == (tree[each.parent].depth + 1 if each.parent else 0)


@pytest.mark.parametrize(("limit", "has_spectrograms"), [(1_000_000, False), (3_000_000, True)])
def test_a_limit_on_a_networks_cost_includes_its_spectrogram(chirps, tmp_path, limit, has_spectrograms):
    (config := tmp_path / "small.toml").write_text(f"epochs = 1\n[space]\nmax_macs = {limit}\n")
    menndl.search(
        chirps[0].parent / "chirps.npz", tmp_path / "run", networks=2, pretrained="none", config=config, **HERE
    )
    networks = menndl.networks(tmp_path / "run")
    assert networks.macs.max() <= limit
    assert networks.description.str.startswith("spectrogram").any() == has_spectrograms
