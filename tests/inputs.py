"""Inputs that are easy to get wrong. Each function fills a `folder`, and returns the path to give as DATA."""

import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import tifffile
from PIL import Image

CLASSES = ("cat", "dog")
COUNT = 12


def _pixels(label, number, side=16):
    """Noise, with a bright band at the top for class 0 and at the bottom for class 1."""
    pixels = np.random.default_rng([label, number]).integers(20, 80, (side, side))
    pixels[slice(0, side // 3) if label == 0 else slice(-(side // 3), None)] += 150
    return pixels.astype("u1")


def _samples(start=0, count=COUNT):
    """(running number, class name, pixels), the classes in turn."""
    for number in range(start, start + 2 * count):
        yield number, CLASSES[number % 2], _pixels(number % 2, number)


def _made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _save(path, pixels, **options):
    Image.fromarray(pixels).save(_made(path), **options)


def _class_folders(root, start=0, count=COUNT):
    for number, name, pixels in _samples(start, count):
        _save(root / name / f"{number}.png", pixels)


def _flat(root, start=0, count=COUNT, pattern="im{}.png"):
    rows = []
    for number, name, pixels in _samples(start, count):
        _save(root / pattern.format(number), pixels)
        rows.append((pattern.format(number), name))
    return pd.DataFrame(rows, columns=["file", "label"])


def _arrays(start=0, count=COUNT):
    samples = list(_samples(start, count))
    return np.stack([pixels for _, _, pixels in samples]), np.array([number % 2 for number, _, _ in samples])


def kaggle_table_beside_flat_train_and_test(folder):
    """Classes cat and dog from train.csv, or a refusal that names it; never the classes `train` and `test`."""
    _flat(folder / "train").rename(columns={"file": "id"}).to_csv(folder / "train.csv", index=False)
    test = _flat(folder / "test", 100, 4).rename(columns={"file": "id"})
    test[["id"]].to_csv(folder / "test.csv", index=False)
    test.assign(label="cat").to_csv(folder / "sample_submission.csv", index=False)
    return folder


def one_table_beside_two_image_folders(folder):
    """Classes cat and dog from metadata.csv; never `part_1` and `part_2`."""
    table = pd.concat([_flat(folder / "part_1"), _flat(folder / "part_2", 100)])
    table.assign(file=table.file.str.removesuffix(".png")).to_csv(folder / "metadata.csv", index=False)
    return folder


def same_ids_in_train_and_test(folder):
    """train.csv's bare ids mean the 24 files in train/, though test/ numbers its files from 0 too."""
    table = _flat(folder / "train", pattern="{}.png")
    _flat(folder / "test", count=15, pattern="{}.png")
    table.assign(file=table.file.str.removesuffix(".png")).rename(columns={"file": "id"}).to_csv(
        folder / "train.csv", index=False
    )
    return folder / "train.csv"


def labels_in_file_names(folder):
    """Classes cat and dog from the names, or a refusal; never the classes `train` and `test1`."""
    for number, name, pixels in _samples():
        _save(folder / "train" / f"{name}.{number}.jpg", pixels)
    _flat(folder / "test1", 100, 4, "{}.jpg")
    return folder


def flat_val_with_annotations(folder):
    """Trains on train/, and takes val/'s labels from its text file or passes val/ over; `images` is no class."""
    for number, name, pixels in _samples():
        _save(folder / "train" / name / "images" / f"{number}.JPEG", pixels)
    _flat(folder / "val" / "images", 100, 4, "v{}.JPEG").to_csv(
        folder / "val" / "annotations.txt", sep="\t", header=False, index=False
    )
    _flat(folder / "test" / "images", 200, 4, "t{}.JPEG")
    return folder


def split_folders_with_longer_names(folder):
    """Classes cat and dog with a test set of 8, or a refusal; never the classes `training_set` and `test_set`."""
    _class_folders(folder / "training_set")
    _class_folders(folder / "test_set", 100, 4)
    return folder


def wrapper_folder(folder):
    """Classes cat and dog from inside the only folder, or a message that names that folder as the one to give."""
    _class_folders(folder / "download" / "train")
    _class_folders(folder / "download" / "test", 100, 4)
    return folder


def masks_beside_images(folder):
    """24 images, or at least a note that half of the 48 files look like masks of the others."""
    for number, name, pixels in _samples():
        _save(folder / name / f"scan {number}.png", pixels)
        _save(folder / name / f"scan {number}_mask.png", pixels > 128)
    return folder


def one_hot_columns(folder):
    """Classes cat and dog from the column that holds the 1."""
    table = _flat(folder / "images")
    hot = pd.get_dummies(table.label).astype(float)
    hot.insert(0, "image", table.file.str.removesuffix(".png"))
    hot.to_csv(folder / "truth.csv", index=False)
    return folder / "truth.csv"


def metadata_jsonl(folder):
    """Classes cat and dog from metadata.jsonl, or a refusal that names that file and says to save it as CSV."""
    _flat(folder).rename(columns={"file": "file_name"}).to_json(folder / "metadata.jsonl", orient="records", lines=True)
    return folder


def train_and_val_tables(folder):
    """val.csv is the validation set, or a note says that it is not used and that a `split` column would do."""
    _flat(folder / "images").to_csv(folder / "train.csv", index=False)
    _flat(folder / "images", 100, 4).to_csv(folder / "val.csv", index=False)
    return folder / "train.csv"


def zip_archive(folder):
    """Classes cat and dog, or a message that says to unpack the archive."""
    _class_folders(folder / "unpacked")
    archive = shutil.make_archive(str(folder / "images"), "zip", folder / "unpacked")
    shutil.rmtree(folder / "unpacked")
    return Path(archive)


def paths_from_another_machine(folder):
    """24 images, found by the ends of their paths, or a message that the paths begin with another machine's folders."""
    table = _flat(folder / "images")
    table.assign(file="D:\\study\\images\\" + table.file).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def labels_1_and_1_point_0(folder):
    """Two classes, not four, or a note that `1` and `1.0` look like one label."""
    table = _flat(folder / "images")
    table["label"] = [f"{row % 2}{'.0' * (row >= COUNT)}" for row in range(len(table))]
    table.to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def space_separated_list(folder):
    """24 images in two classes, from lines of a path, a space and a label."""
    table = _flat(folder / "images")
    (folder / "train.txt").write_text(
        "".join(f"images/{file} {CLASSES.index(label)}\n" for file, label in table.to_numpy())
    )
    return folder / "train.txt"


def pixel_columns(folder):
    """24 images of 16×16, or a message that the table holds pixels and should be saved as arrays."""
    images, labels = _arrays()
    table = pd.DataFrame(images.reshape(len(images), -1)).add_prefix("pixel")
    table.insert(0, "label", labels)
    table.to_csv(_made(folder / "train.csv"), index=False)
    return folder / "train.csv"


def multi_label_rows(folder):
    """Three labels, of which an image has two or none."""
    images, labels = _arrays()
    np.savez(folder / "chest.npz", train_images=images, train_labels=np.stack([labels, labels, labels * 0], 1))
    return folder / "chest.npz"


def count_last_npz(folder):
    """24 images of 16×16×3, or a message that the count must be the first axis."""
    images, labels = _arrays()
    np.savez(folder / "digits.npz", images=np.moveaxis(np.stack([images] * 3, -1), 0, -1), labels=labels[:, None])
    return folder / "digits.npz"


def matlab_file(folder):
    """24 images from this MATLAB 7.3 (HDF5) file, or a message that .mat is not read and how to convert it."""
    images, labels = _arrays()
    with h5py.File(folder / "train.mat", "w", userblock_size=512) as file:
        file["X"], file["y"] = images, labels[None].astype(float)
    with (folder / "train.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return folder / "train.mat"


def dicom_class_folders(folder):
    """A message that names them as damaged (these files have only DICOM's preamble and raw pixels)."""
    for number, name, pixels in _samples():
        _made(folder / name / f"{number}.dcm").write_bytes(bytes(128) + b"DICM" + pixels.tobytes())
    return folder


def fits_listed_in_a_table(folder):
    """24 labelled images."""
    cards = ["SIMPLE  =                    T", "BITPIX  =                    8", "NAXIS   =                    2"]
    cards += ["NAXIS1  =                   16", "NAXIS2  =                   16", "END"]
    header = "".join(card.ljust(80) for card in cards).ljust(2880).encode()
    for number, _, pixels in _samples():
        _made(folder / f"{number}.fits").write_bytes(header + pixels.tobytes().ljust(2880, b"\0"))
    rows = [(f"{number}.fits", name) for number, name, _ in _samples()]
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def jfif_files(folder):
    """All 24 are read, by inspect and by predict: .jfif is JPEG."""
    for number, name, pixels in _samples():
        _save(folder / name / f"{number}.{'jfif' if number % 3 == 0 else 'jpg'}", pixels, format="JPEG")
    return folder


def tiff_written_plane_by_plane(folder):
    """Three channels, one for each page, or a note that two pages of each file are not used."""
    for number, name, pixels in _samples():
        for plane in (_pixels(0, 1000 + number), pixels, pixels // 2):
            tifffile.imwrite(_made(folder / name / f"{number}.tif"), plane, append=True)
    return folder


def four_channel_tiff_by_default(folder):
    """Four channels (tifffile marks the fourth as alpha), or a note that a varying fourth channel is dropped."""
    for number, name, pixels in _samples():
        stack = np.stack([_pixels(0, 1000 + number)] * 3 + [pixels], -1).astype("u2") * 16
        tifffile.imwrite(_made(folder / name / f"{number}.tif"), stack, photometric="rgb")
    return folder


def drawing_on_transparency(folder):
    """The strokes survive (laid on white), or a note says that every image is blank once transparency is dropped."""
    for number, name, pixels in _samples():
        _save(
            folder / name / f"{number}.png", np.dstack([np.zeros((16, 16, 3), "u1"), (pixels > 128).astype("u1") * 255])
        )
    return folder


def _dim_and_bright(start, count):
    """As `_samples`, but the classes differ in brightness, so that a wrong scale shows in the labels."""
    for number in range(start, start + 2 * count):
        pixels = np.random.default_rng(number).integers(20, 80, (16, 16)) + 120 * (number % 2)
        yield number, ("dim", "bright")[number % 2], pixels.astype("u1")


def arrays_in_0_to_1_then_png_files(folder):
    """Returns (DATA, INPUT): each file gets its folder's name as its label, or a warning names the two scales."""
    _, names, images = zip(*_dim_and_bright(0, 100), strict=True)
    np.savez(folder / "train.npz", x_train=(np.stack(images) / 255).astype("f4"), y_train=names)
    for number, name, pixels in _dim_and_bright(1000, COUNT):
        _save(folder / "new" / name / f"{number}.png", pixels)
    return folder / "train.npz", folder / "new"


def png_files_then_arrays_in_0_to_1(folder):
    """Returns (DATA, INPUT): the labels alternate cat, dog, or a warning says that 0..1 is not the model's 0..255."""
    _class_folders(folder / "train", count=100)
    np.save(folder / "new.npy", (_arrays(1000)[0] / 255).astype("f4"))
    return folder / "train", folder / "new.npy"


def x_test_on_another_scale(folder):
    """A note that x_test lies in 0..255 and x_train in 0..1."""
    (images, labels), (test_images, test_labels) = _arrays(), _arrays(100)
    np.savez(folder / "data.npz", x_train=images / 255, y_train=labels, x_test=test_images, y_test=test_labels)
    return folder / "data.npz"


def four_bit_tiff_among_8_bit(folder):
    """Each image's white is 255: the 4-bit TIFFs, which hold 0..15, are scaled as a 4-bit PNG is."""
    for number, name, pixels in _samples():
        if name == "cat":
            _save(folder / name / f"{number}.tif", pixels)
            continue
        packed = (pixels[:, ::2] & 0xF0 | pixels[:, 1::2] >> 4).tobytes()
        tags = {256: 16, 257: 16, 258: 4, 259: 1, 262: 1, 273: 8, 277: 1, 278: 16, 279: len(packed)}
        entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        head = struct.pack("<2sHI", b"II", 42, 8 + len(packed))
        _made(folder / name / f"{number}.tif").write_bytes(
            head + packed + struct.pack("<H", len(tags)) + entries + bytes(4)
        )
    return folder


def sixteen_bit_pgm_among_png(folder):
    """All 24 are read as uint16: the manual lists PGM, and says that 16-bit values are kept."""
    for number, name, pixels in _samples():
        deep = pixels.astype("u2") * 257
        if number % 4 < 2:
            _save(folder / name / f"{number}.png", deep)
        else:
            _made(folder / name / f"{number}.pgm").write_bytes(b"P5 16 16 65535\n" + deep.astype(">u2").tobytes())
    return folder


def resized_image_under_an_ascii_locale(folder):
    """`inspect` prints its note on resizing, with no traceback, under LC_ALL=C PYTHONUTF8=0 PYTHONCOERCECLOCALE=0."""
    _class_folders(folder)
    _save(folder / "cat" / "0.png", _pixels(0, 1, 41))
    return folder


def no_data_pixel(folder):
    """Trains as well as without the one pixel of -3.4e38, or names it as a no-data value; never a model at chance."""
    images, labels = _arrays(count=100)
    images = images.astype("f4")
    images[3, 0, 0] = -3.4e38
    np.savez(folder / "data.npz", x_train=images, y_train=labels)
    return folder / "data.npz"


def large_offset(folder):
    """Trains as well as without the offset: the mean comes off before the values become float32."""
    images, labels = _arrays(count=100)
    np.savez(folder / "data.npz", x_train=images + 1e10, y_train=labels)
    return folder / "data.npz"


def huge_test_pixel(folder):
    """A model is written, and the test image is named; no traceback after the search."""
    (images, labels), (test_images, test_labels) = _arrays(count=100), _arrays(1000)
    test_images = test_images.astype("f4") / 25500
    test_images[0, 4, 4] = 3.4e38
    np.savez(
        folder / "data.npz", x_train=images.astype("f4") / 25500, y_train=labels, x_test=test_images, y_test=test_labels
    )
    return folder / "data.npz"


def one_specimen_at_several_exposures(folder):
    """A note that the 24 test images are near copies of training images, so that the test accuracy is inflated."""
    for number, name, _ in _samples():
        texture = np.kron(np.random.default_rng(number).integers(40, 160, (8, 8)), np.ones((4, 4)))
        for exposure, gain in enumerate((0.7, 1.0, 1.3, 1.5)):
            noisy = texture * gain + np.random.default_rng([number, exposure]).normal(0, 2, texture.shape)
            _save(
                folder / ("train" if exposure else "test") / name / f"{exposure}-{number}.png",
                noisy.clip(0, 255).astype("u1"),
            )
    return folder


def one_image_with_two_labels(folder):
    """A note that names the identical images whose labels disagree."""
    _class_folders(folder)
    _save(folder / "dog" / "again.png", _pixels(0, 0))
    return folder
