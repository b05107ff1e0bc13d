"""Scores of masks are honest about rare classes, classes that are never found, and single scenes."""

import html
import json
import re

import numpy as np
import pytest
from mask_populations import MaskPopulation, mask_trial
from masks import save
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score
from typer.testing import CliRunner

import menndl
from menndl.cli.app import app
from menndl.data.folds import HoldOut
from menndl.data.loading import load_dataset
from menndl.data.readers.raw import DataOptions
from menndl.evaluation.overlap import surface_distances
from menndl.model import segmenter_of
from menndl.store.data_file import read_manifest, read_names
from menndl.store.run import Run


def write_pair(folder, name, mask, seed):
    noise = np.random.default_rng(seed).normal(0, 10, mask.shape)
    save(folder / "images" / f"{name}.png", (40 + 30.0 * mask + noise).clip(0, 255).astype("u1"))
    save(folder / "masks" / f"{name}.png", mask.astype("u1"))


def with_rare_classes(folder, images_of_class, count=40):
    """Write images that all have the classes 0 and 1. Each further class is in the images that are listed for it."""
    for number in range(count):
        mask = 1 * (gaussian_filter(np.random.default_rng(number).normal(size=(32, 32)), 4) > 0)
        for rare, images in enumerate(images_of_class, start=2):
            if number in images:
                mask[:6, 6 * (rare - 2) : 6 * (rare - 1)] = rare
        write_pair(folder, f"{number:02}", mask, 1000 + number)
    return folder


def one_scene(folder):
    write_pair(folder, "scene", np.kron(np.random.default_rng(0).integers(0, 7, (5, 5)), np.ones((32, 32))), 1)
    return folder


def fit_outputs(data, run, *flags):
    (config := run.with_suffix(".toml")).write_text("epochs = 0.05\n[space]\nchannels = [8]\n")
    line = ["fit", data, "--out", run, "--networks", 1, "--seed", 0, "--debug", "--config", config, *flags]
    line += ["--pretrained", "none"]
    text, as_json = (CliRunner().invoke(app, list(map(str, line + more))).stdout for more in ([], ["--json"]))
    return text, json.loads(as_json), html.unescape((run / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("test_share", [None, 0.2])
def test_rare_classes_are_on_every_side(test_share, tmp_path):
    data = with_rare_classes(tmp_path, [(0, 1, 2), (2, 5, 6), (7, 8, 9, 10), (11, 12, 13)])
    for each in menndl.inspect(data, test_share=test_share).classes:
        assert each.train and each.validation and (each.test or not test_share), each


def test_folds_spread_rare_classes_and_test_every_image_once(tmp_path):
    data = with_rare_classes(tmp_path, [(0, 1), (5, 6), (7, 8, 9)], 20)
    folds = [load_dataset(data, DataOptions(hold_out=HoldOut.of_fold(fold, 3))) for fold in range(3)]
    assert sorted(name for each in folds for name in each.names["test"]) == sorted(map(str, data.glob("images/*")))


def test_a_class_that_cannot_be_scored_is_named_beside_the_score(tmp_path):
    text, report, page = fit_outputs(with_rare_classes(tmp_path / "data", [(0,)]), tmp_path / "run")
    assert report["unscored"] == [2] and report["estimates"]["dice"]["low"] < 0.52
    assert "The class 2 could not be scored" in text.partition("\n\n")[0]
    assert "The class 2 could not be scored" in page.partition('id="answer"')[2].partition("</div>")[0]
    assert "The class 2 could not be scored" in page.partition('id="methods"')[2]


@pytest.mark.parametrize("flags", [(), ("--test-share", 0.2)])
def test_one_scene_is_one_image_with_every_class_on_each_side(flags, tmp_path):
    data = one_scene(tmp_path / "data")
    found = menndl.inspect(data, test_share=flags[1] if flags else None)
    assert all(each.train and each.validation and (each.test or not flags) for each in found.classes)
    text, report, page = fit_outputs(data, tmp_path / "run", *flags)
    assert not report["unscored"] and "hold within that image only" in text.partition("\n\n")[0]
    methods = page.partition('id="methods"')[2]
    assert "The data were 1 image with masks" in methods and "taken to be independent" not in methods
    assert "training blocks of 1 image(s)" in page


@pytest.mark.parametrize("flags", [(), ("--normalise", "each")])
def test_the_score_of_test_blocks_is_that_of_the_predicted_map_there(flags, tmp_path):
    data, run = one_scene(tmp_path / "data"), tmp_path / "run"
    report = fit_outputs(data, run, "--test-share", 0.3, *flags)[1]
    layout = read_manifest(Run(run)).layouts["train"]
    assert len(np.unique(layout.levels)) == 1
    image, truth = (np.asarray(Image.open(data / each / "scene.png")) for each in ("images", "masks"))
    model, tested, found = menndl.load_model(run), np.zeros(truth.shape, bool), np.zeros_like(truth)
    for name in read_names(Run(run), "test", range(read_manifest(Run(run)).test_images)):
        top, bottom, left, right = map(int, re.findall(r"\d+", name.rpartition("[")[2]))
        box, levels = np.s_[top:bottom, left:right], (layout.levels[0], layout.contrasts[0])
        found[box] = segmenter_of(model).segment_conformed(image[box][..., None], None, of_scene=levels).classes
        tested[box] = True
    dice = f1_score(truth[tested], found[tested], labels=range(1, 7), average="macro")
    assert report["test_score"] == pytest.approx(dice)


def test_a_class_that_one_mask_lacks_is_as_far_away_as_the_image_allows():
    truth, found = np.zeros((2, 30, 40), "u1")
    truth[5:10, 5:10], found[5:10, 5:10] = 1, 1
    truth[20:25, 20:25], found[0, 0] = 2, 3
    np.testing.assert_array_equal(surface_distances(found, truth, 5, (2.0, 2.0))[1:], [0, 100, 100, np.nan])


@pytest.mark.parametrize("units", [1, 2, 10])
def test_the_interval_of_the_mean_holds_the_truth_when_a_class_is_rare(units):
    population = MaskPopulation((1, 1), (0.95, 0.7), spread=1.0, misses=0.1, rare_units=units)
    rng = np.random.default_rng(units)
    inside, differing = zip(*(mask_trial(population, 20, rng) for _ in range(200)), strict=True)
    for metric in ("dice", "iou", "surface_distance"):
        assert np.mean([each[metric] for each in inside]) >= 0.93
        assert np.mean([each[metric] for each in differing]) <= 0.07


def test_a_class_without_test_examples_is_named_in_other_tasks_too(fitted, digits, tmp_path):
    kept = digits["y_test"] != 3
    np.savez(tmp_path / "new.npz", x=digits["x_test"][kept], y=digits["y_test"][kept])
    found = menndl.evaluate(fitted[0], tmp_path / "new.npz")
    assert found.unscored == [3] and "The class 3 could not be scored" in found.caveats[0]
