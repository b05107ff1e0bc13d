"""Images that each show one small object on an empty background, and copies of images as users make them."""

import io

import numpy as np
from PIL import Image

from menndl.data.copies import find_copies
from menndl.data.splits import hashes_of


def shape(rng, radius):
    """Draw an ellipse, a box, a diamond or a cross, of any proportions and at any angle."""
    reach, angle, stretch = int(2 * radius), rng.uniform(0, np.pi), rng.uniform(0.5, 1)
    down, across = (np.mgrid[-reach : reach + 1, -reach : reach + 1] + rng.random((2, 1, 1))) / rng.uniform(0.6, 1)
    long = np.abs(across * np.cos(angle) + down * np.sin(angle))
    short = np.abs(down * np.cos(angle) - across * np.sin(angle)) / stretch
    cross = np.maximum(np.maximum(long, short), 3 * np.minimum(long, short))
    distance = (np.hypot(long, short), np.maximum(long, short), long + short, cross)[rng.integers(4)]
    return (radius - distance + 0.5).clip(0, 1) * rng.uniform(120, 220)


def source(rng, radius):
    """Draw a smooth elliptical spot, as of a galaxy or a bead."""
    reach, angle = int(2 * radius), rng.uniform(0, np.pi)
    down, across = np.mgrid[-reach : reach + 1, -reach : reach + 1] + rng.random((2, 1, 1))
    long, short = across * np.cos(angle) + down * np.sin(angle), down * np.cos(angle) - across * np.sin(angle)
    widths = radius * rng.uniform(0.25, 0.7, 2)
    return np.exp(-((long / widths[0]) ** 2 + (short / widths[1]) ** 2) / 2) * rng.uniform(120, 220)


def scenes(objects, side, rng, centred=False, noise=0.0):
    """Put each object anywhere on a dark square, or within two pixels of its centre."""
    images = np.zeros((len(objects), side, side, 1), "u1")
    for image, each in zip(images, objects, strict=True):
        room = side - len(each)
        top, left = room // 2 + rng.integers(-2, 3, 2) if centred else rng.integers(room + 1, size=2)
        values = 20 + noise * rng.standard_normal((side, side), "f4")
        values[top : top + len(each), left : left + len(each)] += each
        image[..., 0] = values.round().clip(0, 255)
    return images


def as_jpeg(image):
    Image.fromarray(image[..., 0]).save(file := io.BytesIO(), "JPEG", quality=90)
    return np.asarray(Image.open(file))[..., None]


CHANGES = {
    "darker": lambda image: (0.7 * image + 10).round().astype("u1"),
    "mirrored": lambda image: image[:, ::-1],
    "JPEG": as_jpeg,
}


def linked_share(train, test):
    """Give the share of the test images that are taken for copies of training images."""
    test = np.ascontiguousarray(test)
    pairs = find_copies(train, test, np.concatenate([hashes_of(train), hashes_of(test)]), None).across_test
    return len(np.unique(pairs[:, 1])) / len(test)
