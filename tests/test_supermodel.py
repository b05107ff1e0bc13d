import numpy as np
import pytest
import torch
from helpers import stored

import menndl
from ensemble.pool import Entry, Pool
from ensemble.selection import within_limit
from menndl.store.model_file import read_model
from menndl.task.classification import Classification

QUIETLY = {"quiet": True, "device": "cpu"}


def accuracy_of(path, digits):
    return (menndl.load_model(path).predict(digits["x_test"]) == digits["y_test"]).mean()


def test_the_saved_merge_gives_its_members_mean_logits(fitted, digits, tmp_path):
    report = menndl.supermodel(fitted[0], tmp_path / "one.h5", k=3, tau=0, **QUIETLY)
    networks, top = stored(fitted[0]), menndl.ensemble(fitted[0], k=3)
    (logits,) = menndl.load_model(tmp_path / "one.h5").member_logits(digits["x_test"])
    np.testing.assert_allclose(logits, np.mean([networks[each]["test"] for each in top.members], 0), atol=1e-4)
    assert (report.members, report.ensemble.test_accuracy) == (top.members, top.test_accuracy)
    assert report.ensemble.macs == sum(networks[each]["macs"] for each in top.members)


def test_a_model_that_fits_the_limit_is_kept_with_its_own_weights(fitted, digits, tmp_path):
    report = menndl.supermodel(fitted[0], tmp_path / "one.h5", max_macs=10**9, **QUIETLY)
    expected = menndl.load_model(fitted[0]).predict_proba(digits["x_test"])
    np.testing.assert_allclose(
        menndl.load_model(tmp_path / "one.h5").predict_proba(digits["x_test"]), expected, atol=1e-3
    )
    assert report.test_accuracy == report.run_model.test_accuracy == fitted[1].test_accuracy


def test_a_limit_takes_the_best_that_fit_and_weighs_them_on_validation():
    rng, targets = np.random.default_rng(0), np.arange(1000) % 2

    def entry(name, signal, macs):
        logits = signal * np.eye(2)[targets] + rng.normal(size=(1000, 2))
        return Entry(name, 0.0, "", name, lambda split: logits, loss=1 / signal, macs=macs)

    entries = entry("linear", 0.2, 1), entry("good", 2, 100), entry("too costly", 3, 500)
    pool = Pool(Classification(("a", "b")), entries, targets, None)
    assert [each.id for each in within_limit(pool, entries, lambda each: each.macs <= 110).members] == ["good"]
    assert within_limit(pool, entries, lambda each: False) is None


def test_the_command_keeps_to_a_budget(compressed, digits):
    out, report = compressed
    (member,) = read_model(out).members
    assert report["macs"] == member.graph.cost().macs <= 150_000 < report["ensemble"]["macs"] / 4
    # Seeds and processors give 94% to 98% at this tenth of the ensemble's cost.
    assert report["test_accuracy"] == accuracy_of(out, digits) > 0.9


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_papers_method_gives_a_model_that_predicts_as_reported(device, fitted, digits, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    out, paper = tmp_path / "paper.h5", {"protocol": "paper", "selection": "static", "epochs": 1}
    report = menndl.supermodel(fitted[0], out, k=2, quiet=True, device=device, **paper)
    assert (report.members, report.sparsity, report.selection) == (["errors-1", "errors-2"], 0.85, "static")
    before = out.read_bytes()
    assert report.test_accuracy == accuracy_of(out, digits)
    assert out.read_bytes() == before
    assert {bits.dtype for bits in read_model(out).selection["masks"].values()} == {np.dtype(np.uint8)}


def test_shuffled_test_labels_change_no_weight(run, digits, tmp_path):
    def weights():
        report = menndl.supermodel(run, tmp_path / "out.h5", k=2, max_macs=150_000, epochs=1, **QUIETLY)
        return report, read_model(tmp_path / "out.h5")

    first_report, first = weights()
    shuffled = digits | {"y_test": np.random.default_rng(0).permutation(digits["y_test"])}
    np.savez(tmp_path / "shuffled.npz", **shuffled)
    (run / "data.h5").unlink()
    menndl.search(tmp_path / "shuffled.npz", run, debug=True, **QUIETLY)
    second_report, second = weights()
    assert second_report.test_accuracy < 0.3 < first_report.test_accuracy
    assert (first.mixture, first.members[0].graph) == (second.mixture, second.members[0].graph)
    np.testing.assert_equal(first.members[0].weights, second.members[0].weights)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"k": 0}, "-k is 0"),
        ({"k": 50}, "holds only"),
        ({"sparsity": 85}, "--sparsity is 85, and should be less than 1"),
        ({"tau": float("nan")}, "--tau is nan"),
        ({"recipe": "boosting"}, "--recipe is 'boosting'"),
        ({"max_macs": 5, "k": 1}, "Allow more than 5"),
    ],
)
def test_mistakes_are_named_and_write_nothing(flags, message, fitted, tmp_path):
    with pytest.raises(menndl.MenndlError, match=message):
        menndl.supermodel(fitted[0], tmp_path / "out.h5", **flags, **QUIETLY)
    assert not list(tmp_path.iterdir())


def test_only_a_model_is_overwritten(run):
    with pytest.raises(menndl.MenndlError, match="is not a model"):
        menndl.supermodel(run, run / "data.h5", **QUIETLY)
