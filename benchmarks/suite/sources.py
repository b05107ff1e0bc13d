"""Read each data set of the suite from its download. Nothing is split or sampled here."""

import gzip
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy.io import loadmat
from scipy.signal import resample_poly


@dataclass(frozen=True)
class Examples:
    """The examples of a download, which are decoded only once they have been chosen.

    Attributes:
        items: What names each example, such as its file.
        targets: Each example's class or number, or what `read_mask` takes.
        read: Turns an item into an array, with any channels last.
        read_mask: Turns a target into a mask, for a set with masks.
        groups: Each example's patient or recording, if several examples share one.
        is_test: Whether each example is in the authors' own test set, if that is kept.
    """

    items: Sequence[Any]
    targets: Sequence[Any]
    read: Callable[[Any], np.ndarray] = np.asarray
    read_mask: Callable[[Any], np.ndarray] | None = None
    groups: Sequence[str] | None = None
    is_test: Sequence[bool] | None = None


def picture_reader(mode: str, width: int, height: int) -> Callable[[Path], np.ndarray]:
    """Make a function that reads a picture at this size, keeping its proportions by padding it with black."""

    def read(file: Path) -> np.ndarray:
        return np.asarray(ImageOps.pad(Image.open(file).convert(mode), (width, height), Image.LANCZOS))

    return read


def folder_names(files: Sequence[Path]) -> list[str]:
    return [file.parent.name for file in files]


def with_length(signal: np.ndarray, length: int) -> np.ndarray:
    """Cut a signal to a length, or pad it with zeros."""
    return np.pad(signal[:length], (0, max(0, length - len(signal)))).astype("f4")


def cifar(archive: Path) -> Examples:
    with tarfile.open(archive) as tar:
        images = {Path(each.name): np.asarray(Image.open(tar.extractfile(each))) for each in tar if each.isfile()}
    files = sorted(images)
    is_test = [file.parent.parent.name == "test" for file in files]
    return Examples(files, folder_names(files), images.__getitem__, is_test=is_test)


def fashion(folder: Path) -> Examples:
    def values(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), "u1", offset=header)

    images = np.concatenate([values("train-images-idx3", 16), values("t10k-images-idx3", 16)]).reshape(-1, 28, 28)
    labels = np.concatenate([values("train-labels-idx1", 8), values("t10k-labels-idx1", 8)])
    return Examples(images, labels, is_test=np.arange(len(labels)) >= 60_000)


def signs(folder: Path) -> Examples:
    files = sorted(folder.glob("Dataset/*/*.JPG"))
    return Examples(files, folder_names(files), picture_reader("RGB", 100, 100))


def leaves(folder: Path) -> Examples:
    table = pd.read_csv(folder / "train.csv")
    files = [folder / f"images/{number}.jpg" for number in table["id"]]
    return Examples(files, table["species"].tolist(), picture_reader("L", 128, 128))


def solar(folder: Path) -> Examples:
    table = next(folder.rglob("labels.csv"))
    rows = [line.split() for line in table.read_text().splitlines()]
    return Examples(
        [table.parent / row[0] for row in rows], [float(row[1]) for row in rows], picture_reader("L", 128, 128)
    )


def eurosat(folder: Path) -> Examples:
    files = sorted(folder.glob("data/EuroSAT_RGB/*/*.jpg"))
    return Examples(files, folder_names(files), picture_reader("RGB", 64, 64))


def aerial(folder: Path) -> Examples:
    files = sorted(folder.glob("*/*.jpg"))
    return Examples(files, folder_names(files), picture_reader("RGB", 200, 200))


def xrays(folder: Path) -> Examples:
    """Read children's chest X-rays, with or without pneumonia. The authors' test images are of other patients."""
    arrays = np.load(folder / "pneumoniamnist.npz")
    images = np.concatenate([arrays["train_images"], arrays["test_images"]])
    labels = np.concatenate([arrays["train_labels"], arrays["test_labels"]])[:, 0]
    return Examples(images, labels, is_test=np.arange(len(labels)) >= len(arrays["train_labels"]))


def plankton(folder: Path) -> Examples:
    def read(file: Path) -> np.ndarray:
        return np.asarray(ImageOps.pad(Image.open(file).convert("L"), (48, 48), Image.LANCZOS, color=255))

    files = sorted(folder.glob("train/*/*.jpg"))
    return Examples(files, folder_names(files), read)


def sperm(folder: Path) -> Examples:
    """Read whether each sperm's head is abnormal. The authors' validation and test images are the test set."""
    splits = ("train", "valid", "test")
    images = [np.load(folder / f"mhsma/x_64_{split}.npy") for split in splits]
    labels = np.concatenate([np.load(folder / f"mhsma/y_head_{split}.npy") for split in splits])
    return Examples(np.concatenate(images), labels, is_test=np.arange(len(labels)) >= len(images[0]))


def red_cells(folder: Path) -> Examples:
    """Read blood smears, with the number of red cells that are marked in each."""
    files = sorted(folder.glob("BCCD/JPEGImages/*.jpg"))
    boxes = [ElementTree.parse(folder / f"BCCD/Annotations/{file.stem}.xml") for file in files]
    counts = [len(each.findall("object[name='RBC']")) for each in boxes]
    return Examples(files, counts, picture_reader("RGB", 160, 120))


def fetal_heads(folder: Path) -> Examples:
    """Read ultrasound images, with the head's circumference in the source's pixels, which the image alone shows."""
    table = pd.read_csv(folder / "training_set_pixel_size_and_HC.csv")
    files = [folder / "training_set" / name for name in table["filename"]]
    pixels = table["head circumference (mm)"] / table["pixel size(mm)"]
    examinations = [file.name.partition("_")[0] for file in files]
    return Examples(files, pixels.tolist(), picture_reader("L", 500, 338), groups=examinations)


def ecg(folder: Path) -> Examples:
    """Read the first nine seconds of each recording, at 100 samples a second."""
    names, labels = pd.read_csv(folder / "training2017/REFERENCE.csv").to_numpy(str).T

    def read(name: str) -> np.ndarray:
        signal = loadmat(folder / f"training2017/{name}.mat")["val"][0].astype(float)
        return with_length(resample_poly(signal, 1, 3), 900)

    return Examples(names, labels, read)


def gestures(folder: Path) -> Examples:
    """Read eight channels of EMG in windows of 52 samples that do not overlap. A file holds one of seven gestures."""
    windows, labels, people = [], [], []
    for file in sorted(folder.glob("EvaluationDataset/*/training0/classe_*.dat")):
        samples = np.fromfile(file, "<i2").reshape(-1, 8).astype("f4")
        for start in range(0, len(samples) - 51, 52):
            windows.append(samples[start : start + 52])
            labels.append(int(file.stem.removeprefix("classe_")) % 7)
            people.append(file.parent.parent.name)
    return Examples(windows, labels, groups=people)


def sounds(folder: Path) -> Examples:
    """Read clips of five seconds at 11,025 samples a second. The authors' folds 4 and 5 are the test set."""
    import soundfile

    def read(file: Path) -> np.ndarray:
        samples, rate = soundfile.read(file, always_2d=True)
        return with_length(resample_poly(samples.mean(axis=1), 11_025, rate), 5 * 11_025)

    files = sorted(folder.glob("*/*.ogg"))
    recordings = [file.stem.split("-")[1] for file in files]
    return Examples(files, folder_names(files), read, groups=recordings, is_test=[f.name[0] in "45" for f in files])


def spoken_digits(folder: Path) -> Examples:
    """Read one second of each recording, at 8,000 samples a second."""
    import soundfile

    files = sorted(folder.glob("recordings/*.wav"))
    digits, speakers, _ = zip(*(file.stem.split("_") for file in files), strict=True)
    return Examples(files, digits, lambda file: with_length(soundfile.read(file)[0], 8000), groups=speakers)


def strawberries(folder: Path) -> Examples:
    files = [folder / f"data/Strawberry/Strawberry_{split}.tsv" for split in ("TRAIN", "TEST")]
    rows = np.concatenate([np.loadtxt(file, "f4") for file in files])
    return Examples(rows[:, 1:], rows[:, 0])


def _scan(file: Path) -> np.ndarray:
    import nibabel

    return np.asarray(nibabel.load(file).dataobj)


def _centred(volume: np.ndarray) -> np.ndarray:
    """Pad a crop of a brain to the size that holds the largest."""
    missing = np.subtract((44, 60, 48), volume.shape)
    return np.pad(volume, [(each // 2, each - each // 2) for each in missing])


def hippocampus(folder: Path) -> Examples:
    """Read crops of MRI scans, each scaled by itself, with masks of the two parts of the hippocampus."""
    images, masks = [], []
    for image in sorted(folder.glob("data/TrainingSet/images/*.nii.gz")):
        mask = folder / "data/TrainingSet/labels" / image.name
        # The copy also holds a few scans of other organs, which are far larger.
        if mask.exists() and max(_scan(mask).shape) < 100 and _scan(image).shape == _scan(mask).shape:
            images.append(image)
            masks.append(mask)

    def read(file: Path) -> np.ndarray:
        values = _scan(file).astype("f4")
        return _centred((values - values.mean()) / values.std())

    return Examples(images, masks, read, read_mask=lambda file: _centred(_scan(file).astype("u1")))


def hippocampus_volume(folder: Path) -> Examples:
    scans = hippocampus(folder)
    return Examples(scans.items, [np.count_nonzero(_scan(mask)) for mask in scans.targets], scans.read)


def nuclei(folder: Path) -> Examples:
    """Read the top left 256 by 256 pixels of each image, with all its nuclei as one class."""
    files = sorted(folder.glob("stage1_train/*/images/*.png"))

    def corner(file: Path, mode: str) -> np.ndarray:
        return np.asarray(Image.open(file).convert(mode))[:256, :256]

    def read_mask(objects: Path) -> np.ndarray:
        return np.any([corner(file, "L") for file in objects.iterdir()], axis=0).astype("u1")

    return Examples(files, [file.parent.parent / "masks" for file in files], lambda f: corner(f, "RGB"), read_mask)
