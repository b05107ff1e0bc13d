"""Different small objects are no copies, and no validation example is a copy of a training example."""

import numpy as np
import pytest
from helpers import stored
from scipy.ndimage import gaussian_filter
from small_objects import CHANGES, linked_share, scenes, shape, source

import menndl
from menndl.data.loading import load_dataset
from menndl.data.masks.layout import thumbnails
from menndl.data.splits import hashes_of


@pytest.mark.parametrize(("draw", "centred", "noise"), [(shape, False, 0), (source, False, 2), (source, True, 0)])
def test_different_small_objects_are_no_copies(draw, centred, noise):
    rng = np.random.default_rng(0)
    images = scenes([draw(rng, 4) for _ in range(3000)], 64, rng, centred, noise)
    assert linked_share(images[:1000], images[1000:]) < 0.001


def test_nor_are_they_on_a_fixed_background_or_as_images_with_masks():
    rng = np.random.default_rng(0)
    images = scenes([shape(rng, 4) for _ in range(1500)], 64, rng, noise=1)
    on_texture = (images + 25 * gaussian_filter(rng.normal(size=(64, 64, 1)), 1)).clip(0, 255).astype("u1")
    for each in (on_texture, thumbnails(list(images))):
        assert linked_share(each[:500], each[500:]) < 0.001


@pytest.mark.parametrize("change", CHANGES)
def test_real_copies_of_small_objects_are_still_found(change):
    rng = np.random.default_rng(0)
    images = scenes([shape(rng, 6) for _ in range(500)], 96, rng, noise=2)
    assert linked_share(images, np.stack(list(map(CHANGES[change], images[:100])))) > 0.95


def copies_in_validation(dataset):
    hashes, held_out = hashes_of(dataset.train_images), dataset.manifest.validation_indices
    return np.isin(hashes[held_out], np.delete(hashes, held_out)).sum()


def test_a_large_set_keeps_not_even_a_slight_leak(tmp_path):
    signals = np.random.default_rng(0).normal(size=(12_000, 16)).astype("f4")
    signals[:40] = signals[100:140]
    np.savez(tmp_path / "data.npz", x=signals, y=np.arange(12_000) % 2)
    assert copies_in_validation(load_dataset(tmp_path / "data.npz")) == 0


@pytest.mark.parametrize(("copied", "validation"), [(30, 70), (100, 40)])
def test_copies_in_the_users_validation_set_choose_nothing(copied, validation, digits, quick, tmp_path, caplog):
    x, y = digits["x_train"], digits["y_train"]
    rows = np.arange(300 - copied, 400 - copied)
    np.savez(tmp_path / "data.npz", x_train=x[:300], y_train=y[:300], x_val=x[rows], y_val=y[rows])
    dataset = load_dataset(tmp_path / "data.npz")
    assert copies_in_validation(dataset) == 0
    menndl.search(tmp_path / "data.npz", tmp_path / "run", networks=1, **quick)
    [network] = stored(tmp_path / "run").values()
    assert network["validation_indices"].tolist() == dataset.manifest.validation_indices.tolist()
    assert len(network["validation_indices"]) == pytest.approx(validation, abs=8)
    assert f"{copied} of your 100 validation image(s) look like copies" in caplog.text


def test_a_blank_image_that_every_patient_has_is_not_validated_on(tmp_path):
    signals = np.random.default_rng(0).normal(size=(200, 16)).astype("f4")
    signals[::10] = 0
    np.savez(tmp_path / "data.npz", x=signals, y=np.arange(200) % 2, groups=np.arange(200) // 10)
    dataset = load_dataset(tmp_path / "data.npz")
    assert copies_in_validation(dataset) == 0 and len(dataset.manifest.validation_indices) == 18
