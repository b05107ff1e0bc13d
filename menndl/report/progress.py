"""Progress on stderr: a bar on a terminal, plain lines in a batch log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

from menndl.data.dataset import Dataset
from menndl.data.masks.splitting import count_scenes
from menndl.errors import listing
from menndl.genome.expression import describe
from menndl.genome.genes import RANDOM_FILTERS, SIMPLE
from menndl.report.augmentations import AUGMENTATIONS
from menndl.store.journal import Budget, Dispatched, Event, Interrupted, Planned, Reported, Retired
from menndl.store.plan import Plan, Trainings, TrunkWork
from menndl.store.trial import Failure, Success
from menndl.support.units import readable, readable_size
from menndl.task.inputs import INPUT_NOUNS, readable_shape
from menndl.task.scoring import readable_score

# A batch log has a line with the time left this often.
TICK_SECONDS = 15.0


class Reporter:
    def __init__(self, quiet: bool) -> None:
        # Imported here so that `status` does not wait for it.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._on_terminal = self._console.is_terminal
        self._bar = Progress(BarColumn(), TextColumn("{task.description}"), console=self._console, transient=True)
        self._task, self._said = self._bar.add_task("starting", total=1), set[str]()
        self.track(Budget(), time.time())

    def say(self, line: str) -> None:
        if self._on_terminal:
            self._console.out(line)
        elif not self._console.quiet:
            # rich is many times slower, which a master of thousands of workers would feel.
            print(f"{line}\n", end="", file=self._console.file, flush=True)

    def track(self, budget: Budget, began: float, trained: int = 0) -> None:
        """Measure progress against a budget. `began` is when it would have begun, had the run never stopped."""
        self._budget, self._began, self._trained = budget, began, trained

    @contextmanager
    def running(self, budget: Budget | None = None, began: float | None = None) -> Iterator[Self]:
        """Keep showing how far the work has come, whatever the caller is busy with."""
        self.track(budget or Budget(), began or time.time())
        self._said.clear()
        ticker = threading.Thread(target=self._tick, args=[ended := threading.Event()], daemon=True)
        with self._bar if self._on_terminal else nullcontext():
            ticker.start()
            try:
                yield self
            finally:
                ended.set()
                ticker.join()

    def _tick(self, ended: threading.Event) -> None:
        while not ended.wait(0.5 if self._on_terminal else TICK_SECONDS):
            elapsed, seconds, networks = time.time() - self._began, self._budget.seconds, self._budget.networks
            text = f"{self._trained:,}{f' of {networks:,}' if networks else ''} trained"
            text += f", {readable(max(0.0, seconds - elapsed))} left" if seconds else ""
            limits = ((elapsed, seconds), (self._trained, networks))
            done = max((used / limit for used, limit in limits if limit), default=0)
            self._bar.update(self._task, completed=min(done, 0.999), description=text)
            if not self._on_terminal:
                self.say(f"{readable(elapsed):>7} {text}")

    def count_steps(self, done: int, steps: int) -> None:
        """Print a line at each quarter of a training."""
        if 4 * done // steps > 4 * (done - 1) // steps:
            self.say(f"  step {done:,} of {steps:,}")

    def observe(self, event: Event) -> None:
        elapsed = event.at - self._began
        if isinstance(event, Dispatched):
            candidate, team = event.candidate, f" on {len(event.team)} workers" * bool(event.team)
            bag = f" as a bag of {candidate.folds}" * (candidate.folds > 1)
            origin = f" from the weights of {candidate.start.network}" if candidate.start else ""
            self.say(f"{readable(elapsed):>7} {candidate.id} starts{origin}{bag}{team}: {describe(candidate.genome)}")
        elif isinstance(event, Reported):
            trial = event.trial
            self._trained += isinstance(trial.outcome, Success) and trial.id != SIMPLE
            where = f"{readable(trial.seconds)} on {trial.host}"
            self.say(f"{readable(elapsed):>7} {trial.id} {_verdict(trial.outcome)} ({where})")
        elif isinstance(event, Interrupted):
            trial = event.trial
            self.say(
                f"{readable(elapsed):>7} {trial.id} {_verdict(trial.outcome)} (on {trial.host}). It is tried again."
            )
        elif isinstance(event, Retired):
            self.say(f"{readable(elapsed):>7} A worker on {event.host} ({event.device}) is retired: {event.cause}")
        elif isinstance(event, Planned):
            for line in (each for each in plan_lines(event.plan) if each not in self._said):
                self._said.add(line)
                self.say(f"Plan: {line}")


def _verdict(outcome: Success | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"failed: {outcome.cause}"
    method = f", by {outcome.method}" * bool(outcome.method)
    steps = f" in {outcome.cumulative_steps:,} steps" if outcome.cumulative_steps else ""
    score = readable_score(outcome.score_name, outcome.score)
    verdict = f"reached {score} on validation{steps}{method}"
    if outcome.cut_short:
        taken, planned = outcome.cut_short
        verdict = f"ran out of time after {taken:,} step(s), of {planned:,} planned, with {score} on validation"
    if unused := [AUGMENTATIONS[name] for name in outcome.unused_augmentations]:
        verdict += f". It did not use {listing(unused)}, which no check on validation showed to be harmless"
    return verdict


def data_lines(dataset: Dataset) -> tuple[str, ...]:
    manifest = dataset.manifest
    (channels, *size), task = manifest.preprocessing.image_shape, manifest.task
    outputs = task.outputs_noun
    tests = f"{count:,}" if (count := manifest.test_images) else "no"
    nouns = f"{INPUT_NOUNS[len(size)]}s"
    amount = f"{len(manifest.train_targets):,} training and {tests} test {nouns}"
    if task.gives_masks and (scenes := count_scenes(dataset.names["train"])):
        tested = (
            "" if count_scenes(dataset.names.get("test", ())) or not count else f" and {count:,} whole test {nouns}"
        )
        blocks = len(manifest.train_targets) + (0 if tested else count)
        amount = f"{scenes} {INPUT_NOUNS[len(size)]}(s) cut into {blocks:,} blocks{tested},"
    return (
        f"Data: {amount} "
        f"{'with masks, seen in patches ' * task.gives_masks}of {readable_shape((*size, channels))}, "
        + (
            f"in {task.output_size} classes." if outputs == "classes" else f"with {task.output_size} {outputs[:-1]}(s)."
        ),
        f"Layout: {dataset.layout}.",
        f"{outputs.capitalize()}: {listing(task.names, 30)}.",
    )


def plan_lines(plan: Plan) -> list[str]:
    """Put a plan into sentences."""
    lines = []
    if speeds := ", ".join(f"{rate:,.0f} examples a second on {kind}" for kind, rate in plan.speeds.items()):
        lines.append(f"the reference network trains at {speeds}.")
    for rung in plan.rungs:
        shares = listing([f"{arm} {share:.0%}" for arm, share in rung.shares.items()])
        lines.append(f"rung {rung.number} of {rung.of} has {readable(rung.seconds)}: {shares}.")
    lines += [
        f"heads on {_trunk(each)}{f', in about {readable(each.seconds)} of work' * bool(speeds)}."
        for each in plan.passes
    ]
    if plan.channels > 3 and (plan.fine_tuning or any(each.source != RANDOM_FILTERS for each in plan.passes)):
        lines.append(f"the backbones see the {plan.channels} channels averaged into three.")
    if tuning := plan.fine_tuning:
        lines.append(f"fine-tune {_trunk(tuning)}, for about {tuning.epochs:.3g} epochs{_team(tuning.team)}.")
    if own := plan.from_scratch:
        text = f"from scratch, {_phase(own)}."
        if plan.shrink > 1:
            text += f" To train for enough steps, they start with images {plan.shrink} times smaller."
        lines.append(f"{text} They will take about {readable_size(plan.expected_bytes)} of disk.")
    return lines


def _trunk(work: TrunkWork) -> str:
    return f"{work.side:,} random filters" if work.source == RANDOM_FILTERS else f"{work.source} at {work.side} pixels"


def _phase(plan: Trainings) -> str:
    epochs = f"{plan.epochs:,.0f} epochs" if plan.epochs >= 100 else f"{plan.epochs:.3g} epochs"
    length = epochs if plan.seconds is None else f"{readable(plan.seconds)} (about {epochs})"
    size = f"{plan.macs / 1e9:.3g}G" if plan.macs >= 999.5e6 else f"{plan.macs / 1e6:.3g}M"
    return f"about {plan.networks:,} networks of about {size} multiply-adds, each for {length}{_team(plan.team)}"


def _team(workers: int) -> str:
    return f" with a team of {workers:,}" * (workers > 1)
