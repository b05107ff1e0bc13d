"""Train on half of a set's classes, and see how well `unfamiliarity` tells their test images from others.

The others are the test images of another set, and those of the classes that were held out.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import menndl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--pretrained", default="auto")
    arguments = parser.parse_args()
    data = dict(np.load(arguments.data))
    known = {split: data[f"y_{split}"] <= data["y_train"].max() // 2 for split in ("train", "test")}
    like = Image.fromarray(data["x_test"][0])
    sets = {"its own classes": data["x_test"][known["test"]], "held-out classes": data["x_test"][~known["test"]]}
    for path in arguments.others:
        images = (Image.fromarray(each).convert(like.mode).resize(like.size) for each in np.load(path)["x_test"][:300])
        sets[path.stem] = np.stack(list(images))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "half.npz"), **{name: data[name][known["train"]] for name in ("x_train", "y_train")}
        )
        menndl.fit(
            path,
            run := Path(folder, "run"),
            time=arguments.seconds,
            seed=0,
            pretrained=arguments.pretrained,
            quiet=True,
        )
        model = menndl.load_model(run)
    tables = {name: menndl.predict(model, images[:300]) for name, images in sets.items()}
    own = tables.pop("its own classes")
    print(f"{(own.unfamiliarity > 0.95).mean():.1%} of its own test images score above 0.95.")
    for name, other in tables.items():
        truth = [0] * len(own) + [1] * len(other)
        areas = (
            roc_auc_score(truth, sign * np.r_[own[key], other[key]])
            for key, sign in (("unfamiliarity", 1), ("confidence", -1))
        )
        print("{}: AUC {:.3f} by unfamiliarity, and {:.3f} by low confidence".format(name, *areas))


if __name__ == "__main__":
    main()
