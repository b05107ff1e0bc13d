"""Write a small run for each task, each kind of input and each way of reading, with its data and its predictions."""

import json
import shutil
from pathlib import Path

import masks
import numpy as np
import safetensors.numpy
import scientific_inputs as cases
from huggingface_hub import hf_hub_download
from PIL import Image

import menndl

WITH_SIMPLE_MODEL = "epochs = 3\n[space]\nchannels = [4, 6, 8]\nunits = [8]\nmax_macs = 400_000\n"
# A model that holds the simple model takes a megabyte, so most runs do without it.
SETTINGS = "simple_models = false\n" + WITH_SIMPLE_MODEL
BACKBONE = Path("backbone")


def numbers(folder):
    area = [10 + 90 * label + number / 7 for number, label, _ in cases._cases(40)]
    return cases._saved(cases._pictures(folder, 40).assign(area=area), folder / "table.csv")


def several_labels(folder):
    return cases._saved(cases._pictures(folder, 40).assign(findings=["top", "bottom;dark"] * 20), folder / "table.csv")


def spectra(folder):
    return cases._saved(cases._spectra(40), folder / "spectra.csv")


def scans_of_uneven_size_and_scale(folder):
    for number, label, name in cases._cases(12):
        values = cases._volume(label, number, 6 + number % 3).T * 10.0 ** (number % 3)
        cases._nifti(folder / name / f"{number}.nii.gz", values.astype("f4"), np.diag([1, 1, 2 + number % 2, 1]))
    return folder


def participants(folder):
    table = cases._pictures(folder).assign(label=cases.CLASSES * 12, participant_id=[f"P{n % 8}" for n in range(24)])
    return cases._saved(table, folder / "table.csv")


def named_groups(folder):
    table = cases._pictures(folder).assign(label=cases.CLASSES * 12, patient=["7", "7.0", "8", "9", "3", "4"] * 4)
    return cases._saved(table, folder / "table.csv")


def greek_labels(folder):
    return cases._saved(cases._pictures(folder).assign(label=["α", "β"] * 12), folder / "table.csv")  # noqa: RUF001


def classes_beside_an_amount(folder):
    table = cases._pictures(folder).assign(outcome=cases.CLASSES * 12, dose=cases._amounts())
    return cases._saved(table, folder / "table.csv")


def large_images(folder):
    for number, label, name in cases._cases(8):
        image = Image.fromarray(cases._picture(label, number, 4)).resize((640, 64), Image.Resampling.NEAREST)
        image.save(cases._made(folder / name / f"{number}.png"))
    return folder


def write_backbone():
    """Write weights that repeat a short pattern, so that they compress to nearly nothing.

    Most hidden units are zero. Those get no gradient, so a fine-tuned network compresses well too.
    """
    source, pattern = "timm/convnext_atto.d2_in1k", np.random.default_rng(0).normal(size=251).astype("f4")
    BACKBONE.mkdir()
    (BACKBONE / "config.json").write_text(json.dumps({"architecture": "convnext_atto"}))
    weights = {}
    for name, published in safetensors.numpy.load_file(hf_hub_download(source, "model.safetensors")).items():
        weights[name] = np.resize(pattern, published.shape) / np.float32(published[0].size ** 0.5)
        if ".mlp.fc1." in name:
            weights[name][4:] = 0
        if name.endswith(".mlp.fc2.weight"):
            weights[name][:, 4:] = 0
    safetensors.numpy.save_file(weights, BACKBONE / "model.safetensors")


def pretrained(folder):
    return participants(folder)


def fine_tune(folder):
    return participants(folder)


def student(folder):
    return greek_labels(folder)


def bag(folder):
    """Waves of two frequencies and any phase, which no linear model can tell apart."""
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    waves = np.sin((0.5 + 0.7 * labels[:, None]) * np.arange(24) + rng.uniform(0, 7, (40, 1)))
    np.savez(folder / "waves.npz", x_train=waves, y_train=labels)
    return folder / "waves.npz"


def small_objects(folder):
    """One small square or bar in each image. Some lie at the same place, and are taken for near copies."""
    rng, labels, images = np.random.default_rng(0), np.arange(200) % 2, np.zeros((200, 96, 96), "u1")
    for image, label in zip(images, labels, strict=True):
        top, left = 6 * rng.integers(1, 14, 2)
        image[top : top + 3, left : left + 3 - label] = rng.integers(100, 255)
    np.savez(folder / "objects.npz", x_train=images, y_train=labels)
    return folder / "objects.npz"


def images_with_masks(folder):
    masks.write_pairs(folder, 12)
    return folder


def masks_with_a_rare_class(folder):
    for number in range(20):
        image, mask = masks.drawn(number, (32, 32))
        masks.save(folder / "images" / f"{number}.png", image)
        masks.save(folder / "masks" / f"{number}.png", mask if number < 3 else np.where(mask == 200, 0, mask))
    return folder


def one_scene(folder):
    image, mask = masks.drawn(0, (96, 96))
    masks.save(folder / "images" / "scene.png", image)
    masks.save(folder / "masks" / "scene.png", mask)
    return folder


KINDS = {
    numbers: {"test_share": 0.2},
    several_labels: {"task": "multilabel"},
    spectra: {"pretrained": "auto", "networks": 4},
    scans_of_uneven_size_and_scale: {},
    participants: {},
    named_groups: {},
    greek_labels: {},
    classes_beside_an_amount: {"label_column": "outcome"},
    large_images: {},
    pretrained: {"pretrained": str(BACKBONE)},
    fine_tune: {"pretrained": str(BACKBONE), "networks": 6},
    student: {"networks": 3, "max_macs": 100_000},
    bag: {"time": 30},
    small_objects: {"test_share": 0.2},
    images_with_masks: {"test_share": 0.25},
    masks_with_a_rare_class: {},
    one_scene: {},
    cases.target_with_detection_limit_beside_age: {"task": "regression", "label_column": "age"},
    cases.missing_code_in_a_target: {"task": "regression"},
    cases.signals_with_an_id_and_no_header: {},
    cases.spectra_of_256_small_counts: {},
    cases.slices_of_many_scans_in_class_folders: {},
    cases.a_file_for_each_channel_of_a_volume: {},
    cases.dicom_with_a_colour_table: {},
    cases.radiographs_of_8_12_and_16_bits: {},
    cases.fits_wavelengths_before_flux: {},
    cases.matlab_struct_beside_a_time_axis: {},
}
MASK_SETTINGS = "epochs = 0.05\n[space]\nchannels = [8]\nmax_parameters = 30_000\n"
OWN_SETTINGS = {
    numbers: WITH_SIMPLE_MODEL,
    several_labels: WITH_SIMPLE_MODEL,
    spectra: WITH_SIMPLE_MODEL,
    participants: WITH_SIMPLE_MODEL,
    pretrained: "simple_models = false\n[space]\nmax_macs = 8_000_000",
    fine_tune: "epochs = 3\nsimple_models = false\n[space]\nmax_macs = 60_000_000",
    student: SETTINGS.replace("epochs = 3", "epochs = 30"),
    # A number of epochs or a limit on the cost would turn bags off.
    bag: "[space]\nchannels = [4, 6, 8]\nunits = [8]\n",
    images_with_masks: MASK_SETTINGS,
    masks_with_a_rare_class: MASK_SETTINGS,
    one_scene: MASK_SETTINGS,
}


def predictions_of(model, inputs):
    gives_masks = menndl.load_model(model).task == "segmentation"
    return menndl.predict(model, inputs, probabilities=not gives_masks, device="cpu")


def write_kinds():
    """Give each kind a folder with `data/` and `run/`. kinds.json has its DATA, flags and every model's predictions."""
    kinds = {}
    write_backbone()
    for write, flags in KINDS.items():
        (folder := Path(write.__name__)).mkdir()
        (folder / "data").mkdir()
        data, run = write(folder / "data"), folder / "run"
        (config := folder / "settings.toml").write_text(OWN_SETTINGS.get(write, SETTINGS))
        flags = {"pretrained": "none", "networks": 1, **flags, "config": str(config)}
        menndl.fit(data, run, seed=0, debug=True, quiet=True, device="cpu", **flags)
        (run / "report.html").unlink()
        shutil.rmtree(run / "cache" / "features", ignore_errors=True)
        inputs = data / "images" if (data / "masks").is_dir() else data
        files = [run / "model.h5", *run.glob("simple-model.h5"), *run.glob("networks/*/*.h5")]
        predictions = {str(file): predictions_of(file, inputs).to_dict("list") for file in files}
        kinds[folder.name] = {"data": str(data), "inputs": str(inputs), "flags": flags, "by_file": predictions}
    shutil.rmtree(BACKBONE)
    Path("kinds.json").write_text(json.dumps(kinds))
