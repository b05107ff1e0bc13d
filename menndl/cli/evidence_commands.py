"""The commands that test a model, doubt its labels and explain it."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from menndl.api import commands, evidence
from menndl.cli import options
from menndl.cli.forwarding import forwarding
from menndl.cli.summaries import records, scores_summary, show
from menndl.evaluation.folds import CrossValidation
from menndl.evaluation.scores import Evaluation
from menndl.report.wording import metric_title, metric_value

_SUSPECTS_PRINTED = 10


@forwarding(
    evidence.evaluate,
    data=Annotated[
        Path | None, Argument(metavar="[DATA]", help="Labelled data. By default the test set of the model's run.")
    ],
    against=Annotated[Path | None, Option(metavar="MODEL", help="Compare with this model, on the same examples.")],
    out=Annotated[Path | None, Option(metavar="FILE.html", help="Also write a report to this file.")],
)
def evaluate(found: Evaluation, as_json: bool, out: Path | None, **_: Any) -> None:
    """Score a model on labelled data, with 95% intervals and for each class."""
    show(as_json, asdict(found), scores_summary(found) + f"\nThe report is {out}" * bool(out))


@forwarding(
    commands.crossval,
    out=Annotated[Path, Option(metavar="FOLDER", help="It gets a run for each fold. Use it again to resume.")],
    time=Annotated[str | None, Option(help="Wall time for each fold: 90s, 10m, 1h30m or 02:00:00.")],
    folds=Annotated[int, Option(help="How many parts to hold out in turn.")],
)
def crossval(found: CrossValidation, as_json: bool, out: Path, **_: Any) -> None:
    """Cross-validate: run a whole `fit` for each fold, and score all their held-out answers."""
    name = next(iter(found.metrics))
    folds = ", ".join(metric_value(fold.metrics[name], name) for fold in found.folds if name in fold.metrics)
    summary = f"{scores_summary(found)}\n{metric_title(name)} by fold: {folds}\nThe report is {out / 'report.html'}"
    show(as_json, asdict(found), f"{summary}\nThe predictions are in {out / 'predictions.csv'}")


@forwarding(
    evidence.audit,
    run=options.RunFolder,
    out=Annotated[Path | None, Option(metavar="FILE.csv", help="Write every training image's score to this file.")],
    time=Annotated[str, Option(help="The most time to spend on training the networks that judge the labels.")],
)
def audit(frame: Any, as_json: bool, out: Path | None, **_: Any) -> None:
    """Rank the training images by how likely their labels are wrong."""
    lines, report = [frame.head(_SUSPECTS_PRINTED).to_string(index=False)], frame.attrs["report"]
    lines += [f"Pictures of the first are in {report}"] * bool(report)
    show(
        as_json, {"suspects": records(frame) if as_json else None}, "\n".join(lines + [f"All are in {out}"] * bool(out))
    )


@forwarding(
    evidence.explain,
    out=Annotated[Path, Option(metavar="FOLDER", help="It gets a picture and a map for each input.")],
    label=Annotated[str | None, Option(help="The class, label or target to explain. By default the likeliest.")],
)
def explain(frame: Any, as_json: bool, out: Path, **_: Any) -> None:
    """Draw what the model's answer rests on, over each input."""
    show(as_json, {"explanations": records(frame)}, f"{len(frame):,} picture(s) are in {out}")


COMMANDS = (evaluate, crossval, audit, explain)
