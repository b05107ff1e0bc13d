"""Write a small run for each task, each kind of input and each way of reading, with its data and its predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import scientific_inputs as cases
from huggingface_hub import hf_hub_download
from PIL import Image

import menndl

SETTINGS = "epochs = 3\n[space]\nchannels = [4, 6, 8]\nunits = [8]\nmax_macs = 400_000\n"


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


def pretrained(folder):
    """Pictures, beside a backbone whose weights repeat a short pattern, so that they compress to nearly nothing."""
    source, pattern = "timm/convnext_atto.d2_in1k", np.random.default_rng(0).normal(size=251).astype("f4")
    Path("backbone").mkdir()
    Path("backbone/config.json").write_text(json.dumps({"architecture": "convnext_atto"}))
    published = safetensors.numpy.load_file(hf_hub_download(source, "model.safetensors"))
    weights = {
        name: np.resize(pattern, each.shape) / np.float32(each[0].size ** 0.5) for name, each in published.items()
    }
    safetensors.numpy.save_file(weights, "backbone/model.safetensors")
    return participants(folder)


KINDS = {
    numbers: {"test_share": 0.2},
    several_labels: {"task": "multilabel"},
    spectra: {"pretrained": "auto", "networks": 4},
    scans_of_uneven_size_and_scale: {},
    participants: {},
    named_groups: {},
    greek_labels: {},
    classes_beside_an_amount: {},
    large_images: {},
    pretrained: {"pretrained": "backbone"},
    cases.target_with_detection_limit_beside_age: {"task": "regression"},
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


def write_kinds():
    """Each kind gets a folder with `data/` and `run/`. kinds.json has its DATA, its flags and its predictions."""
    kinds = {}
    for write, flags in KINDS.items():
        (folder := Path(write.__name__)).mkdir()
        (folder / "data").mkdir()
        data, run = write(folder / "data"), folder / "run"
        (config := folder / "settings.toml").write_text(
            "[space]\nmax_macs = 8_000_000" if write is pretrained else SETTINGS
        )
        flags = {"pretrained": "none", "networks": 1, **flags, "config": str(config)}
        menndl.fit(data, run, seed=0, debug=True, quiet=True, device="cpu", **flags)
        (run / "report.html").unlink()
        shutil.rmtree(run / "cache" / "features", ignore_errors=True)
        predictions = menndl.predict(run, data, probabilities=True, device="cpu")
        kinds[folder.name] = {"data": str(data), "flags": flags, "predictions": predictions.to_dict("list")}
    shutil.rmtree("backbone")
    Path("kinds.json").write_text(json.dumps(kinds))
