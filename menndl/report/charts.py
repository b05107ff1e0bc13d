"""The page's pictures, as data URIs. No text of the user's goes into one."""

import base64
import io
import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from PIL import Image, ImageDraw

from menndl.report.evolution import Relative
from menndl.report.timeline import Point
from menndl.task.scoring import score_title

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#a0aec0"
_LARGEST_THUMBNAIL, _MOST_CELLS = 160, 400


def percent(share: float, position: float) -> str:
    return f"{100 * share:.5g}%"


def axis_title(score_name: str) -> str:
    title = score_title(score_name)
    return title[0].upper() + title[1:]


def format_scores(axes: Axes, score_name: str) -> None:
    if score_name == "accuracy":
        axes.yaxis.set_major_formatter(percent)


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def new_chart(x: str, y: str, height: float = 3.0) -> tuple[Figure, Axes]:
    # Fixed margins: an automatic layout would draw everything twice.
    figure = Figure(figsize=(4.8, height))
    axes = figure.add_axes((0.17, 0.52 / height, 0.8, 1 - 0.62 / height), xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def rendered(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
    return png.getvalue()


def _time_unit(seconds: float) -> tuple[int, str]:
    return (1, "Seconds") if seconds < 300 else (60, "Minutes") if seconds < 18_000 else (3600, "Hours")


def _networks(axes: Axes, points: Sequence[Point | Relative], x: Sequence[float], y: Sequence[float]) -> None:
    members, xs, ys = np.array([each.is_member for each in points]), np.array(x), np.array(y)
    crowded = len(points) > 200
    axes.plot(xs[~members], ys[~members], "o", color=_GREY, ms=2 if crowded else 5, alpha=0.4 if crowded else 1, mew=0)
    axes.plot(xs[members], ys[members], "o", color=_ORANGE, ms=6, label="members", zorder=3)
    axes.legend(loc="lower right" if crowded else "best")


def fitness_over_time(points: Sequence[Point]) -> str:
    points = sorted(points, key=lambda each: each.seconds)
    unit, name = _time_unit(points[-1].seconds)
    figure, axes = new_chart(f"{name} of search", "Fitness")
    times, fitnesses = [each.seconds / unit for each in points], [each.fitness for each in points]
    axes.step(times, np.maximum.accumulate(fitnesses), where="post", color=_BLUE, label="best so far")
    _networks(axes, points, times, fitnesses)
    axes.set_xlim(left=0)
    return data_uri(rendered(figure))


def family_tree(trees: Sequence[Sequence[Relative]], score_name: str) -> str:
    """Draw each network at its number of ancestors and its validation score, with a line from its parent."""
    figure, axes = new_chart("Steps from a founder", f"Validation {score_title(score_name)}")
    for is_promoted, colour, label in ((False, _GREY, "bred"), (True, _BLUE, "promoted")):
        lines = []
        for tree in trees:
            places = {each.id: (each.depth, each.score) for each in tree}
            lines += [
                (places[each.parent], places[each.id])
                for each in tree
                if each.parent and each.is_promoted == is_promoted
            ]
        if lines:
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.8, label=label))
    relatives = [each for tree in trees for each in tree]
    _networks(axes, relatives, [each.depth for each in relatives], [each.score for each in relatives])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    format_scores(axes, score_name)
    return data_uri(rendered(figure))


def score_against_cost(points: Sequence[Point], model: tuple[int, float] | None, score_name: str) -> str:
    figure, axes = new_chart("Multiply-adds for one image", f"Validation {score_title(score_name)}")
    if model:
        axes.plot(*model, "*", color=_BLUE, ms=13, label="the model")
    by_cost = sorted(points, key=lambda each: each.macs)
    best = np.maximum.accumulate([each.score for each in by_cost])
    axes.step([each.macs for each in by_cost], best, where="post", color=_BLUE, lw=1, label="best at each cost")
    _networks(axes, points, [each.macs for each in points], [each.score for each in points])
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(EngFormatter(sep="") if high < 5 * low else NullFormatter())
    format_scores(axes, score_name)
    return data_uri(rendered(figure))


def score_by_size(scores: Sequence[float], model: tuple[int, float], score_name: str) -> str:
    figure, axes = new_chart("Networks", axis_title(score_name))
    axes.plot(range(1, len(scores) + 1), scores, "o-", color=_GREY, label="the fittest, equally weighted")
    axes.plot(*model, "*", color=_BLUE, ms=13, label="the model")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    format_scores(axes, score_name)
    axes.legend()
    return data_uri(rendered(figure))


def calibration(reliability: np.ndarray) -> str:
    figure, axes = new_chart("Probability given", "Share that came true", height=4.4)
    confidence, accuracy, counts = reliability.T
    axes.plot((0, 1), (0, 1), "--", color=_GREY)
    axes.scatter(confidence, accuracy, 12 + 250 * counts / counts.sum(), color=_BLUE, clip_on=False)
    return data_uri(rendered(figure))


def confusion(pairs: np.ndarray, counts: np.ndarray, classes: int) -> str:
    """Draw the confusion matrix. With very many classes, neighbours share a cell."""
    figure, axes = new_chart("Predicted class, by number", "True class, by number", height=4.4)
    matrix = np.histogramdd(pairs, bins=min(classes, _MOST_CELLS), range=[(0, classes)] * 2, weights=counts)[0]
    shares = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, extent=(0.5, classes + 0.5, classes + 0.5, 0.5))
    return data_uri(rendered(figure))


def predicted_against_true(true: np.ndarray, predicted: np.ndarray) -> str:
    figure, axes = new_chart("True", "Predicted")
    axes.axline((true.mean(), true.mean()), slope=1, ls="--", color=_GREY)
    _dots(axes, true, predicted)
    return data_uri(rendered(figure))


def residuals(true: np.ndarray, predicted: np.ndarray, margins: np.ndarray) -> str:
    figure, axes = new_chart("Predicted", "True less predicted")
    axes.axhline(0, ls="--", color=_GREY)
    outside = np.abs(true - predicted) > margins
    _dots(axes, predicted[~outside], (true - predicted)[~outside])
    _dots(axes, predicted[outside], (true - predicted)[outside], _ORANGE)
    return data_uri(rendered(figure))


def _dots(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str = _BLUE) -> None:
    axes.plot(x, y, "o", color=colour, ms=2 if len(x) > 500 else 4, alpha=0.5, mew=0)


def roc_curves(curves: Sequence[tuple[int, np.ndarray, np.ndarray]], names: Sequence[object]) -> str:
    """Draw a curve for each numbered class, from where it is present and from its probabilities."""
    # The chart's font lacks most scripts, and has little room.
    named = all(re.fullmatch(r"[A-Za-z0-9][ -#%-~]{0,19}", str(names[number - 1])) for number, _, _ in curves)
    figure, axes = new_chart("False positive rate", "True positive rate", height=4.4)
    axes.plot((0, 1), (0, 1), "--", color=_GREY)
    for number, present, scores in curves:
        thresholds = np.append(np.unique(scores), np.inf)
        rates = (
            1 - np.searchsorted(np.sort(each), thresholds) / len(each) for each in (scores[~present], scores[present])
        )
        axes.plot(*rates, lw=1.3, label=str(names[number - 1] if named else number), clip_on=False)
    axes.legend(title=None if named else "Number in the table", loc="lower right", ncols=2, fontsize="small")
    return data_uri(rendered(figure))


def utilisation(edges: np.ndarray, busy: np.ndarray) -> str:
    unit, name = _time_unit(edges[-1])
    figure, axes = new_chart(f"{name} of search", "Workers busy")
    axes.stairs(busy, edges / unit, fill=True, color=_BLUE)
    axes.set(ylim=(0, 1.02), xlim=(0, edges[-1] / unit))
    axes.yaxis.set_major_formatter(percent)
    return data_uri(rendered(figure))


def thumbnail(pixels: np.ndarray) -> str:
    """Draw an image, the middle slice of a volume, or the curve of a signal's mean channel."""
    if pixels.ndim == 2:
        return _trace(pixels.mean(axis=1))
    pixels = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
    image = Image.fromarray(displayable(pixels))
    image.thumbnail((_LARGEST_THUMBNAIL, _LARGEST_THUMBNAIL))
    return as_uri(image)


def displayable(pixels: np.ndarray) -> np.ndarray:
    """Give an image as 8-bit colour or grey. Other types are stretched, and other channels show as their mean."""
    shown = pixels if pixels.shape[2] == 3 else pixels.mean(axis=2)
    if pixels.dtype != np.uint8 or pixels.max() < 32:
        shown = shown.astype(float) - shown.min()
        shown *= 255 / (shown.max() or 1)
    return shown.astype(np.uint8)


def _trace(values: np.ndarray) -> str:
    image, side = Image.new("RGB", (_LARGEST_THUMBNAIL,) * 2, "white"), _LARGEST_THUMBNAIL - 1
    heights = side * (values.max() - values) / (np.ptp(values) or 1)
    ImageDraw.Draw(image).line(list(zip(np.linspace(0, side, len(values)), heights, strict=True)), _BLUE, 2)
    return as_uri(image)


def as_uri(image: Image.Image) -> str:
    image.save(png := io.BytesIO(), "png")
    return data_uri(png.getvalue())
