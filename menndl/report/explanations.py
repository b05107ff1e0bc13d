"""Write a picture of each input with its saliency laid over it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from menndl.data.dataset import require_within
from menndl.data.decoding.stacks import kept, left_out
from menndl.data.preparation import require_usable
from menndl.data.readers.raw import DataOptions
from menndl.errors import MenndlError, listing, look_up, printable, warn
from menndl.evaluation.saliency import Saliency, saliency_of
from menndl.report.charts import displayable, rendered
from menndl.report.tables import require_replaceable_csv, write_csv
from menndl.store.files import replacing

if TYPE_CHECKING:
    from menndl.inference import Inference

_MOST_INPUTS = 2000
_COLUMNS = ["input", "explained", "picture", "map"]


def explain(
    model: "Inference", images: Path | ArrayLike, out: Path, label: str | None, options: DataOptions
) -> pd.DataFrame:
    source = model.expected.open(images, options)
    names = model.stored.task.names
    index = out / "index.csv"
    require_within(len(source), _MOST_INPUTS, "inputs", "Each takes up to 343 predictions, so give fewer at a time.")
    output = (
        None if label is None else look_up({str(name): place for place, name in enumerate(names)}, label, "--label")
    )
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not index.exists()):
        raise MenndlError(f"{out} holds other files. Give a new folder for --out.")
    require_replaceable_csv(index, _COLUMNS, "a list of explanations")
    # Written first too, so that a folder which was left half done is still known as ours.
    write_csv(pd.DataFrame(columns=_COLUMNS), index)
    unit = "fall in log odds" if model.stored.task.gives_probabilities else "fall in value"
    rows: list[tuple[object, ...]] = []
    for batch in model.batches(source):
        for pixels, logits in zip(batch.pixels, batch.logits.swapaxes(0, 1), strict=True):
            name = printable(source.name(position := kept(source)[len(rows)]))
            found = saliency_of(model, pixels, logits, output)
            stem = f"{position:04d}-{re.sub(r'[^A-Za-z0-9]+', '-', Path(name).stem).strip('-')[:60]}"
            with replacing(out / f"{stem}.png") as path:
                path.write_bytes(_picture(pixels, found, str(names[found.output]), unit))
            with replacing(out / f"{stem}.npy") as path, path.open("wb") as file:
                np.save(file, np.stack([found.ensemble, found.disagreement]).astype("f4"))
            rows.append((name, names[found.output], str(out / f"{stem}.png"), str(out / f"{stem}.npy")))
    write_csv(frame := pd.DataFrame(rows, columns=_COLUMNS), index)
    require_usable(bad := left_out(source), options.skip_bad)
    if bad:
        warn(f"Left out {len(bad):,} image(s): {listing([each.name for each in bad], 3)}.")
    return frame


def _picture(pixels: np.ndarray, found: Saliency, name: str, unit: str) -> bytes:
    maps = found.ensemble, found.disagreement
    reach = float(np.abs(found.ensemble).max()) or 1.0
    flat = pixels.ndim == 2
    if pixels.ndim == 4:
        # A volume shows the slice that matters most.
        depth = int(np.abs(found.ensemble).max(axis=(1, 2)).argmax())
        pixels, maps, name = pixels[depth], (maps[0][depth], maps[1][depth]), f"{name}, slice {depth}"
    figure = Figure(figsize=(6, 4.2) if flat else (8.4, 2.7))
    panels: list[Axes] = list(figure.subplots(*((3, 1) if flat else (1, 3))))
    figure.subplots_adjust(0.02, 0.04, 0.88 if flat else 0.92, 0.88, 0.38, 0.45)
    for axes, title in zip(panels, ("Input", f"Red speaks for {name[:24]}", "Where members differ"), strict=True):
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_axis_off()
        if flat:
            axes.plot(pixels, color="black", lw=0.8)
        else:
            axes.imshow(displayable(pixels), cmap="gray")
    for axes, values, colours, low in zip(panels[1:], maps, ("bwr", "viridis"), (-reach, 0), strict=True):
        where = {"extent": (-0.5, len(pixels) - 0.5, *axes.get_ylim()), "aspect": "auto"} if flat else {}
        shown = axes.imshow(np.atleast_2d(values), colours, vmin=low, vmax=reach, alpha=0.55, **where)  # type: ignore[arg-type]
        bar = figure.colorbar(shown, cax=axes.inset_axes((1.02, 0, 0.02 if flat else 0.05, 1)))
        bar.ax.tick_params(labelsize=7)
        bar.set_label(unit, size=7)
    return rendered(figure)
