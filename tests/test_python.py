"""The scikit-learn classifier, the frame of networks, and plugins."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import command, stored
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import menndl

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_classifier_works_with_clone_and_cross_validation(digits, quick, tmp_path):
    rows, names = digits["x_train"].reshape(1400, 64), np.array(list("abcdefghij"), object)[digits["y_train"]]
    classifier = menndl.Classifier(networks=1, seed=0, **quick)
    assert is_classifier(classifier)
    with pytest.raises(NotFittedError):
        classifier.predict(rows)
    assert cross_val_score(classifier, rows, names, cv=2, error_score="raise").min() > 0.6
    fitted = clone(classifier).set_params(out=tmp_path).fit(digits["x_train"], names, groups=np.arange(1400) // 20)
    assert fitted.predict_proba(rows[:3]).sum(axis=1) == pytest.approx(1)
    assert copy.deepcopy(fitted).score(rows, names) == (fitted.predict(rows) == names).mean() > 0.8
    [network] = stored(fitted.run_).values()
    assert len(network["validation_indices"]) % 20 == 0


def test_a_runs_networks_as_a_frame(fitted):
    frame, networks = menndl.networks(fitted[0]).set_index("id"), stored(fitted[0])
    for column in ("fitness", "macs", "description"):
        assert frame[column].to_dict() == {name: each[column] for name, each in networks.items()}


def test_the_example_of_a_custom_layer_and_metric(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / "extending.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = tmp_path / "runs" / "extended"
    networks = stored(run)
    custom = next(each for each in networks.values() if " squeeze " in each["description"])
    assert custom["fitness"] < menndl.networks(run).set_index("id").validation_accuracy[custom["id"]]
    assert "Lineage" in menndl.report(run).read_text(encoding="utf-8")
    with pytest.raises(menndl.MenndlError, match=r"'squeeze'.*MENNDL_PLUGINS"):
        menndl.load_model(custom["path"])
    np.save(tmp_path / "blank.npy", np.zeros((2, 8, 8)))
    environment = os.environ | {"MENNDL_PLUGINS": "my_parts", "PYTHONPATH": str(EXAMPLES)}
    assert len(command("predict", custom["path"], tmp_path / "blank.npy", env=environment).stdout.splitlines()) == 3


def test_built_in_names_cannot_be_taken():
    with pytest.raises(menndl.MenndlError, match="not built in"):
        menndl.register_metric("auc", max)
