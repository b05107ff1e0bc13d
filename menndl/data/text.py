"""Turn bytes into text, and compare headings."""

import numpy as np


def text_of(data: bytes) -> str:
    # Imported here so that `status` does not wait for it.
    from bs4 import UnicodeDammit

    return (data and UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup) or ""


def as_text(array: np.ndarray) -> np.ndarray:
    """Decode an array of bytes, and leave any other as it is."""
    if array.dtype.kind != "S":
        return array
    distinct, places = np.unique(array, return_inverse=True)
    return np.array(list(map(text_of, distinct.tolist())), str)[places]


def plain_heading(heading: object) -> str:
    """Spell a heading without the differences in case and in spaces that retyping brings."""
    return " ".join(str(heading).casefold().replace("_", " ").split())
