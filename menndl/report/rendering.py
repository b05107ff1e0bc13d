"""Write an HTML page from a template, and never over a file that is not an unchanged page of ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from menndl.errors import MenndlError
from menndl.evaluation.overlap import MaskTesting
from menndl.evaluation.scores import Evaluation
from menndl.evaluation.testing import Testing
from menndl.report.evidence import evidence
from menndl.report.progress import plan_lines
from menndl.report.wording import interval_method, metric_title, metric_value, with_interval
from menndl.store.outputs import is_recorded, keep_under_another_name, require_replaceable_output, writing_output
from menndl.store.run import REPORT, Run
from menndl.support.units import readable
from menndl.task.scoring import readable_score

_MARK = b'<meta name="generator" content="menndl">'


def require_replaceable_page(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise MenndlError(f"{out} is to be a report. Give a file whose name ends in .html.")
    require_replaceable_output(out, REPORT)


def keep_unrecorded_report(run: Run) -> None:
    """Move a run's report out of the way if its record is lacking, as in a run of an earlier release."""
    if run.report.is_file() and not is_recorded(run.report) and _MARK in run.report.read_bytes()[:1000]:
        keep_under_another_name(run.report)


def write_page(out: Path, template: str, context: Mapping[str, Any]) -> None:
    environment = Environment(
        loader=PackageLoader("menndl.report", "templates"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"percent": "{:.2%}".format, "thousands": "{:,}".format, "duration": readable}
    environment.filters |= {
        each.__name__: each for each in (interval_method, metric_title, metric_value, with_interval, plan_lines)
    }
    environment.filters["score"] = lambda value, name: readable_score(name, value)
    with writing_output(out, REPORT) as path:
        path.write_text(environment.get_template(template).render(context), encoding="utf-8")


def write_evaluation_page(
    out: Path, title: str, testing: Testing | MaskTesting, evaluation: Evaluation, methods: str, rival: str = ""
) -> None:
    context = evidence(testing, evaluation)
    write_page(out, "evaluation.html", context | {"title": title, "methods": methods, "rival": rival})
