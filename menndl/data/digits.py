"""The built-in data: scikit-learn's 8×8 handwritten digits."""

from pathlib import Path

import numpy as np

from menndl.data.found import DataOptions, Found, Labelled


def read_digits(path: Path, options: DataOptions) -> Found | None:
    if str(path) != "digits":
        return None
    # Imported here because it takes a second, which other commands need not pay.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        digits.images.astype(np.uint8), digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return Found({"train": Labelled(x_train, y_train), "test": Labelled(x_test, y_test)})
