"""Get a model's answers for labelled examples: new data, a run's own held-out images, or all the folds of runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ensemble.evaluation import EnsembleReport
from ensemble.pool import Split
from menndl.analysis.ensembles import mixture_of
from menndl.data.dataset import SplitName
from menndl.data.decoding.formats import Format
from menndl.data.decoding.stacks import Files, Rows, Source, Stack, kept, left_out
from menndl.data.description import FILE_ID
from menndl.data.loading import read_dataset
from menndl.data.preparation import require_usable, units_of
from menndl.data.readers.archives import is_archive, unpacked
from menndl.data.readers.raw import DataOptions, RawDataset
from menndl.data.splits import hashes_of
from menndl.data.targets import array_name, targets_for
from menndl.errors import DamagedFileError, MenndlError, listing, printable
from menndl.evaluation.scores import ClassScores, Estimate, Tested
from menndl.store.data_file import read_manifest, read_names
from menndl.store.image_cache import map_images
from menndl.store.network_file import read_logits
from menndl.store.run import Run
from menndl.task.answers import Answers, in_own_units

if TYPE_CHECKING:
    from menndl.inference import Inference

# From rows of a `Tested` to each example's name and, if they can be had, its pixels.
Pictures = Callable[[Sequence[int]], list[tuple[str, np.ndarray | None]]]


@dataclass(frozen=True)
class Testing:
    """Each model's answers for the same examples. `where` says in a few words which those are."""

    models: list[Tested]
    pictures: Pictures
    where: str
    notes: list[str]


def pictures_in(run: Run, split: str, positions: np.ndarray) -> Pictures:
    def pictures(rows: Sequence[int]) -> list[tuple[str, np.ndarray | None]]:
        chosen, images = positions[list(rows)].tolist(), None
        with suppress(DamagedFileError):
            images = map_images(run, split)
        names = read_names(run, split, chosen)
        return [(name, None if images is None else images[each]) for name, each in zip(names, chosen, strict=True)]

    return pictures


def from_logits(run: Run, summary: EnsembleReport, split: Split) -> Tested:
    """Give an ensemble's answers for a run's test or validation images, from its members' stored logits."""
    data = read_manifest(run)
    logits = np.stack([read_logits(Path(member.file), split) for member in summary.member_details])
    targets, groups = data.test_targets, data.test_groups
    if split == "validation":
        targets, groups = data.validation_targets, None if data.groups is None else data.groups[data.validation_indices]
    assert targets is not None
    return Tested(Answers.of(data.task, logits, mixture_of(summary)), in_own_units(data.task, targets), groups)


def on_test_set(models: Sequence["Inference"], run: Run) -> Testing:
    data = read_manifest(run)
    if data.test_targets is None:
        raise MenndlError(f"{run.folder} has no test set. Give labelled DATA, or start a run with --test-share 0.2.")
    if any(
        (each.stored.task, each.stored.preprocessing.mean) != (data.task, data.preprocessing.mean) for each in models
    ):
        raise MenndlError(f"A model was not trained on the data of {run.folder}. Give labelled DATA to test on.")
    images, targets = map_images(run, "test"), in_own_units(data.task, data.test_targets)
    tested = [Tested(_answers(each, Stack(Rows(images), "test"))[0], targets, data.test_groups) for each in models]
    return Testing(
        tested, pictures_in(run, "test", np.arange(len(targets))), f"the test set of {run.folder.resolve().name}", []
    )


@contextmanager
def on_data(models: Sequence["Inference"], path: Path, options: DataOptions, run: Run | None) -> Iterator[Testing]:
    """Test on the data's test set, or on all of it. If the first model's `run` is at hand, its images are noticed."""
    first = models[0].stored
    if any(
        (each.stored.task.kind, set(each.stored.task.names)) != (first.task.kind, set(first.task.names))
        for each in models
    ):
        raise MenndlError("The two models predict different things, so they cannot be compared.")
    with ExitStack() as cleanup:
        place = cleanup.enter_context(unpacked([path], None)) / path.name if is_archive(path) else path
        found = _read_for(models[0], place, options)
        split = next(each for each in list[SplitName](["test", "validation", "train"]) if each in found.parts)
        part, results, sources, hashes = found.parts[split], [], list[Source](), []
        for model in models:
            labels = targets_for(
                model.stored.task, part.labels, part.count, found.target_names, not options.label_column
            )
            source = model.expected.source_of(part, array_name("x", split), options)
            answers, own_hashes = _answers(model, source)
            require_usable([*found.bad, *left_out(source)], options.skip_bad and len(own_hashes) > 0)
            units = units_of(found, [(part, source)], targets := labels.values["test"][kept(source)], options)
            results.append(Tested(answers, targets, units.numbers))
            sources.append(source)
            hashes.append(own_hashes)
        usable = np.intersect1d(kept(sources[0]), kept(sources[-1]))
        results = [each.only(np.isin(kept(source), usable)) for each, source in zip(results, sources, strict=True)]
        if np.isnan(results[0].targets).all():
            raise MenndlError(f"No example of {path} has a target.")
        notes = [*found.notes, *labels.doubts, *_seen_in_training(run, hashes[0])]
        notes += [f"The groups are by {units.source}."] * bool(units.source)
        if bad := [*found.bad, *left_out(sources[0])]:
            notes.append(f"Left out {len(bad):,} image(s): {listing([each.name for each in bad], 3)}.")

        def pictures(rows: Sequence[int]) -> list[tuple[str, np.ndarray | None]]:
            return [_picture(sources[0], each, models[0].expected.format) for each in usable[list(rows)]]

        where = f"the {split} set of {path.name}" if len(found.parts) > 1 else f"all of {path.name}"
        yield Testing(results, pictures, printable(where), list(map(printable, notes)))


def _read_for(model: "Inference", path: Path, options: DataOptions) -> RawDataset:
    """Read labelled data, whose columns and folders are told by the model's own names."""
    task, description = model.stored.task, model.stored.description
    names, options = tuple(map(str, task.names)), replace(model.expected.options(options), task=task.kind)
    if task.kind == "classification":
        options = replace(options, known_classes=frozenset(names))
    else:
        options = replace(options, known_targets=(*options.known_targets, *names))
    if description and description.arrays and description.id != FILE_ID and not options.array:
        # Of a file's several arrays, the model was trained on one.
        with suppress(MenndlError):
            return read_dataset(path, replace(options, array=description.arrays))
    return read_dataset(path, options)


def _answers(model: "Inference", source: Source) -> tuple[Answers, np.ndarray]:
    """Give the answers for a source's usable images, and their hashes."""
    batches = [
        (model.answers(each.logits), hashes_of(np.ascontiguousarray(each.pixels))) for each in model.batches(source)
    ]
    return Answers.joined([answers for answers, _ in batches]), np.concatenate([hashes for _, hashes in batches])


def _picture(source: Source, position: int, target: Format) -> tuple[str, np.ndarray]:
    if isinstance(source, Stack):
        return source.name(position), source.images[position]
    return printable(source.name(position)), next(Files([source.paths[position]], source.reading).chunks(target))[0]


def _seen_in_training(run: Run | None, hashes: np.ndarray) -> Iterator[str]:
    with suppress(DamagedFileError):
        if run and (seen := int(np.isin(hashes, hashes_of(map_images(run, "train"))).sum())):
            yield f"{seen:,} of these {len(hashes):,} examples are training images, so the scores are too good."


@dataclass(frozen=True)
class Fold:
    run: str
    count: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class CrossValidation:
    """The scores of each fold, and those of all folds' held-out answers together, as an `Evaluation` has them."""

    folds: list[Fold]
    task: str
    count: int
    groups: int | None
    metrics: dict[str, Estimate]
    baseline: dict[str, float]
    per_class: list[ClassScores]
    notes: list[str]


def over_folds(runs: Sequence[Run], summaries: Sequence[EnsembleReport]) -> tuple[list[Fold], Testing]:
    parts = [from_logits(run, summary, "test") for run, summary in zip(runs, summaries, strict=True)]
    folds = [
        Fold(str(run.folder), len(part.targets), summary.test_metrics)
        for run, part, summary in zip(runs, parts, summaries, strict=True)
    ]
    # A group lies in one fold, and each fold numbers its own.
    groups = [part.groups * len(parts) + number for number, part in enumerate(parts) if part.groups is not None]
    answers, targets = (
        Answers.joined([part.answers for part in parts]),
        np.concatenate([part.targets for part in parts]),
    )
    places = [(run, row) for run, part in zip(runs, parts, strict=True) for row in range(len(part.targets))]

    def pictures(rows: Sequence[int]) -> list[tuple[str, np.ndarray | None]]:
        return [pictures_in(run, "test", np.array([row]))([0])[0] for run, row in (places[each] for each in rows)]

    tested = Tested(answers, targets, np.concatenate(groups) if groups else None)
    return folds, Testing([tested], pictures, f"{len(runs)} folds, each held out from a search of its own", [])
