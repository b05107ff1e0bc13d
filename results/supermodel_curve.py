"""Compress a run's top four to several costs, and plot test accuracy against cost beside the best single network."""

import argparse
import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import menndl


def measure(run: Path) -> dict[str, Any]:
    def build(max_macs: int | None) -> dict[str, Any]:
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            report = menndl.supermodel(run, Path(folder, "model.h5"), k=4, max_macs=max_macs)
        return asdict(report) | {"seconds": round(time.perf_counter() - began, 1)}

    merged = build(None)
    budgets = merged["ensemble"]["macs"] // 2, merged["first_member"]["macs"]
    return {"search_seconds": round(menndl.status(run).seconds, 1), "supermodels": [merged, *map(build, budgets)]}


def plot(supermodels: list[dict[str, Any]], title: str, out: Path) -> None:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Multiply-adds for one image, millions", ylabel="Test accuracy, %", title=title)
    for label, points, style in (
        ("Supermodel", supermodels, "o-"),
        ("Top-4 ensemble", [supermodels[0]["ensemble"]], "s"),
        ("Best single network", [supermodels[0]["first_member"]], "^"),
    ):
        costs, accuracies = [each["macs"] / 1e6 for each in points], [100 * each["test_accuracy"] for each in points]
        axes.plot(costs, accuracies, style, label=label)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--title", default="")
    parser.add_argument("--out", type=Path, default=Path("results/supermodel_curve.png"), help="and .json beside it")
    arguments = parser.parse_args()
    measured = measure(arguments.run)
    arguments.out.with_suffix(".json").write_text(json.dumps(measured, indent=1) + "\n")
    plot(measured["supermodels"], arguments.title, arguments.out)


if __name__ == "__main__":
    main()
