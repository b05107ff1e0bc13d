"""One folder of image files for each class, with or without `train/` and `test/` above them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from menndl.data.dataset import Found, Labelled
from menndl.errors import MenndlError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_COLOUR_MODES = {"P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr"}


def read_folders(root: Path) -> Found | None:
    if not root.is_dir():
        return None
    splits = {folder.name.lower(): folder for folder in _subfolders(root)}
    if "train" not in splits or not _list_images(splits["train"]):
        files = _list_images(root)
        if nested := [folder.name for name, folder in splits.items() if name == "test" and _list_images(folder)]:
            raise MenndlError(
                f"{root} has {nested[0]}/ with classes inside, but no train/. Name the training folder so."
            )
        return Found(_decode(files)) if files else None
    train, test = _list_images(splits["train"]), _list_images(splits["test"]) if "test" in splits else []
    unused = [folder.name for name, folder in splits.items() if name != "train" and not (name == "test" and test)]
    notes = (f"Only class folders in train/ and test/ are read. Not used: {', '.join(unused)}.",) if unused else ()
    both = _decode(train + test)
    images, labels = (np.split(array, [len(train)]) for array in (both.images, both.labels))
    return Found(Labelled(images[0], labels[0]), Labelled(images[1], labels[1]) if test else None, notes)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name))


def _list_images(root: Path) -> list[tuple[Path, str]]:
    return [
        (path, folder.name)
        for folder in _subfolders(root)
        for path in sorted(folder.rglob("*"), key=str)
        if path.suffix.lower() in _SUFFIXES and not any(map(_hidden, path.parts[len(folder.parts) :]))
    ]


def _decode(files: list[tuple[Path, str]]) -> Labelled:
    first_path = files[0][0]
    first = _pixels(first_path)
    images = np.empty((len(files), *first.shape), first.dtype)
    for position, (path, _) in enumerate(files):
        pixels = _pixels(path)
        if pixels.shape[:2] != first.shape[:2] or pixels.dtype != first.dtype:
            raise MenndlError(
                f"{path} is {_format(pixels)}, but {first_path} is {_format(first)}. "
                "Convert all images to one size and bit depth."
            )
        if pixels.shape[2] > images.shape[3]:
            images = images.repeat(pixels.shape[2], axis=3)
        images[position] = pixels
    return Labelled(images, np.array([label for _, label in files]))


def _pixels(path: Path) -> np.ndarray:
    """(height, width, 1 or 3)."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            mode = "RGB" if image.mode in _COLOUR_MODES else "L" if image.mode in ("1", "LA") else None
            return np.atleast_3d(np.asarray(image.convert(mode) if mode else image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise MenndlError(f"Cannot decode {path}: {error}. Replace or remove it.") from None


def _format(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]}×{pixels.shape[0]} {pixels.dtype}"
