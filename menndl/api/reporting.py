"""Write the HTML report of one or more runs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ensemble.draws import REPEATS
from ensemble.errors import EnsembleError
from ensemble.evaluation import evaluate
from ensemble.pool import Ensemble, Pool
from ensemble.study import Study
from menndl.api.ensembling import choose
from menndl.api.status import read_status
from menndl.api.studying import study_pool
from menndl.errors import DamagedFileError, MenndlError, warn
from menndl.pages.page import require_replaceable, write_page
from menndl.store.model_file import member_ids, read_mixture
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run


def write_report(runs: Sequence[Run], out: Path | None) -> Path:
    whole, page = load_pool(runs), out or (runs[0].report if len(runs) == 1 else Path("report.html"))
    require_replaceable(page)

    def write(pool: Pool) -> None:
        chosen, combine = (len(runs) == 1 and _saved(runs[0], pool)) or (choose(pool, None, None), "softmax")
        statuses, summary = [read_status(run) for run in runs], evaluate(pool, chosen, combine)
        write_page(page, runs, statuses, pool, chosen, summary, _study(runs, pool) if runs[1:] else None)

    skipping_damaged(whole, write)
    return page


def _study(runs: Sequence[Run], pool: Pool) -> Study | None:
    try:
        return study_pool(runs, pool, REPEATS, seed=0)
    except DamagedFileError:
        raise
    except (MenndlError, EnsembleError) as error:
        warn(f"The report has no study. {error}")
        return None


def _saved(run: Run, pool: Pool) -> tuple[Ensemble, str] | None:
    """The run's model, if it is made of the run's networks."""
    entries = {entry.id: entry for entry in pool.entries}
    with suppress(MenndlError, KeyError):
        mixture = read_mixture(run.model)
        return Ensemble(tuple(entries[name] for name in member_ids(run.model)), mixture.weights), mixture.combine
    return None
