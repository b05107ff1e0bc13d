"""Progress on stderr: a bar on a terminal, plain lines in a batch log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from menndl.data.dataset import Dataset
from menndl.errors import listing
from menndl.evolution.plan import Plan
from menndl.evolution.transfer_plan import TransferPlan
from menndl.genome.expression import describe
from menndl.genome.genes import Genome
from menndl.genome.random_filters import has_random_filters
from menndl.settings import Settings
from menndl.store.journal import Budget, Dispatched, Event, Interrupted, Reported, Retired
from menndl.store.trial import Failure, Success
from menndl.support.units import readable, readable_size
from menndl.task.inputs import INPUT_NOUNS, readable_shape
from menndl.task.scoring import readable_score


class Reporter:
    def __init__(self, quiet: bool) -> None:
        # Imported here so that `status` does not wait for it.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._on_terminal = self._console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            disable=not self._on_terminal,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._budget, self._began, self._trained = Budget(), 0.0, 0

    def say(self, line: str) -> None:
        if self._on_terminal:
            self._console.out(line)
        elif not self._console.quiet:
            # rich is many times slower, which a master of thousands of workers would feel.
            print(line, file=self._console.file, flush=True)

    @contextmanager
    def tracking(self, budget: Budget, began: float, trained: int) -> Iterator[None]:
        """Show progress. `began` is when the budget's clock would have started, had the run never stopped."""
        self._budget, self._began, self._trained = budget, began, trained
        if self._on_terminal:
            with self._bar:
                yield
        else:
            yield

    def count_steps(self, done: int, steps: int) -> None:
        """Print a line at each quarter of a training."""
        if 4 * done // steps > 4 * (done - 1) // steps:
            self.say(f"  step {done:,} of {steps:,}")

    def observe(self, event: Event) -> None:
        elapsed = event.at - self._began
        if isinstance(event, Dispatched):
            self.say(f"{readable(elapsed):>7} {event.candidate.id} starts: {describe(event.candidate.genome)}")
        elif isinstance(event, Reported):
            trial = event.trial
            self._trained += isinstance(trial.outcome, Success)
            where = f"{readable(trial.seconds)} on {trial.host}"
            self.say(f"{readable(elapsed):>7} {trial.id} {_verdict(trial.outcome)} ({where})")
        elif isinstance(event, Interrupted):
            trial = event.trial
            self.say(
                f"{readable(elapsed):>7} {trial.id} {_verdict(trial.outcome)} (on {trial.host}). It is tried again."
            )
        elif isinstance(event, Retired):
            self.say(f"{readable(elapsed):>7} A worker on {event.host} ({event.device}) is retired: {event.cause}")
        limits = ((elapsed, self._budget.seconds), (self._trained, self._budget.networks))
        done = max((used / limit for used, limit in limits if limit), default=0)
        self._bar.update(self._task, completed=min(done, 0.999), description=f"{self._trained} trained")


def _verdict(outcome: Success | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"failed: {outcome.cause}"
    verb = "stopped early at" if outcome.stopped_early else "reached"
    steps = f" in {outcome.cumulative_steps:,} steps" if outcome.cumulative_steps else ""
    return f"{verb} {readable_score(outcome.score_name, outcome.score)} on validation{steps}"


def data_lines(dataset: Dataset) -> tuple[str, ...]:
    manifest = dataset.manifest
    (channels, *size), task = manifest.preprocessing.image_shape, manifest.task
    outputs = {"classification": "classes", "regression": "targets", "multilabel": "labels"}[task.kind]
    tests = f"{count:,}" if (count := manifest.test_images) else "no"
    return (
        f"Data: {len(manifest.train_targets):,} training and {tests} test {INPUT_NOUNS[len(size)]}s "
        f"of {readable_shape((*size, channels))}, "
        + (
            f"in {task.output_size} classes." if outputs == "classes" else f"with {task.output_size} {outputs[:-1]}(s)."
        ),
        f"Layout: {dataset.layout}.",
        f"{outputs.capitalize()}: {listing(task.names, 30)}.",
    )


def plan_line(plan: Plan, settings: Settings, slots: int, expected_bytes: int, shrink: int = 1) -> str:
    first = (
        f"{_phase(plan)} on {slots} worker(s)." + " Weak ones stop early, which makes room for more." * plan.stops_early
    )
    first += f" To train for enough steps, they start with images {shrink} times smaller." * (shrink > 1)
    finals = (
        f" For the last {readable(plan.finals_seconds)}, the best are scaled up: {_phase(plan.finals)}."
        if plan.finals
        else ""
    )
    return (
        f"Plan: {'explore ' * bool(plan.finals)}{first}{finals} "
        f"They will take about {readable_size(expected_bytes)} of disk. "
        f"Population {plan.population}, {settings.protocol} protocol, seed {settings.seed}."
    )


def transfer_line(plan: TransferPlan, channels: int, timed: bool) -> str:
    def sizes(genomes: Sequence[Genome]) -> str:
        return ", ".join(
            dict.fromkeys(f"{each.trunk.source} at {each.trunk.side} pixels" for each in genomes if each.trunk)
        )

    if (trunk := plan.heads[0].trunk if plan.heads else None) and has_random_filters(trunk):
        return f"Heads on {trunk.side:,} random filters come first."
    parts = [f"Pretrained networks come first{f', for up to {readable(plan.seconds)}' * timed}."]
    parts += [f"The images seem {'like' if plan.like_photographs else 'unlike'} the photographs that they learnt from."]
    parts += [f"Frozen: {sizes(plan.heads)}."] * bool(plan.heads)
    parts += [f"Fine-tuned: {sizes(plan.fine_tunings)}."] * bool(plan.fine_tunings)
    parts += [f"They see the {channels} channels averaged into three."] * (channels > 3)
    return " ".join(parts)


def _phase(plan: Plan) -> str:
    epochs = f"{plan.epochs:,.0f} epochs" if plan.epochs >= 100 else f"{plan.epochs:.3g} epochs"
    length = epochs if plan.seconds is None else f"{readable(plan.seconds)} (about {epochs})"
    size = f"{plan.macs / 1e9:.3g}G" if plan.macs >= 999.5e6 else f"{plan.macs / 1e6:.3g}M"
    each = "each parent and its heir together" if plan.heirs else "each"
    return f"about {plan.networks:,} networks of about {size} multiply-adds, {each} for {length}"
