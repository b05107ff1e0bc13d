"""Merge the members, save the result as a model, and measure what was saved."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ensemble.calibration import fit_temperature
from ensemble.combination import softmax
from ensemble.pool import Pool
from ensemble.supermodel.building import Workshop
from ensemble.supermodel.layers import Layers, macs
from ensemble.supermodel.merging import Tolerance, merge
from ensemble.supermodel.paper.selection import Selection, Tuner
from ensemble.supermodel.tracing import trace
from menndl.nn.network import Network
from menndl.report.progress import Reporter
from menndl.store.data_file import read_description
from menndl.store.history import load_history
from menndl.store.model_file import Member, Mixture, StoredModel, require_replaceable, write_supermodel
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run
from menndl.supermodel.conversion import to_network
from menndl.supermodel.measures import Examiner
from menndl.supermodel.members import Base, Faculty
from menndl.supermodel.request import SupermodelReport, SupermodelRequest
from menndl.training.coaching import quick_logits
from menndl.training.examples import predict_logits

_SHARE_OF_SEARCH = 0.3
_FEWEST_STEPS = 100
# As a multiple of the best member's steps.
_LONGEST_DISTILLATION = 2


def build_supermodel(
    runs: Sequence[Run], out: Path, request: SupermodelRequest, device: str, reporter: Reporter
) -> SupermodelReport:
    require_replaceable(out)
    whole = load_pool(runs).only(lambda entry: entry.has_weights)
    return skipping_damaged(whole, lambda pool: _build(runs, pool, out, request, device, reporter))


def _build(
    runs: Sequence[Run], pool: Pool, out: Path, request: SupermodelRequest, device: str, reporter: Reporter
) -> SupermodelReport:
    faculty = Faculty(runs, pool, request, torch.device(device), reporter)
    preprocessing = read_description(faculty.run).preprocessing
    torch.manual_seed(request.seed)
    members = faculty.members()
    traced = [trace(member.network, preprocessing.image_shape) for member in members]
    reporter.say(f"Merging {len(members)} network(s) of {sum(map(macs, traced)):,} multiply-adds in all.")
    layers, tolerance = _merged(traced, runs, request, faculty, reporter)
    network = to_network(layers, preprocessing.image_shape).tuned_for(torch.device(device))
    selection = _selection(network, request, faculty, reporter)

    # In the paper protocol the search's networks have trained on each other's validation images.
    unseen = pool.validation_labels is not None or request.recipe != "search"
    validation = predict_logits(network, faculty.data.source, faculty.data.validation)
    mixture = Mixture(temperature=fit_temperature(softmax(validation), faculty.validation.truth) if unseen else 1.0)
    saved = Member("supermodel", network.description, network.weights())
    names = [member.id for member in members]
    stored = StoredModel(preprocessing, (saved,), mixture, vars(selection) if selection else None)
    write_supermodel(out, stored, f"Supermodel of {' '.join(names)}")

    reporter.say("Measuring.")
    examiner, merged = Examiner(faculty.run, faculty.data, unseen), Base(saved.id, network)
    logits = [examiner.logits(member) for member in members]
    return SupermodelReport(
        **vars(examiner.measure([merged], [examiner.logits(merged, selection.revise if selection else None)])),
        members=names,
        recipe=request.recipe,
        sparsity=request.sparsity,
        tau=tolerance.tau,
        selection=request.selection if selection else "none",
        ensemble=examiner.measure(members, logits),
        first_member=examiner.measure(members[:1], logits[:1]),
    )


def _merged(
    members: list[Layers], runs: Sequence[Run], request: SupermodelRequest, faculty: Faculty, reporter: Reporter
) -> tuple[Layers, Tolerance]:
    workshop = Workshop(faculty.training, faculty.validation, faculty.coach, reporter.say, quick_logits)
    if request.tau is None:
        tolerance = workshop.tolerance_for(members, request.absolute_tau)
    else:
        tolerance = Tolerance(request.tau, request.absolute_tau)
    if request.max_macs is None:
        return merge(members, tolerance), tolerance
    if request.epochs is None:
        affordable = _SHARE_OF_SEARCH * _work_of(runs) / (request.max_macs * faculty.coach.batch_size)
        steps = max(_FEWEST_STEPS, min(round(affordable), _LONGEST_DISTILLATION * faculty.best_steps))
    else:
        steps = math.ceil(request.epochs * len(faculty.training) / faculty.coach.batch_size)
    return workshop.within(members, tolerance, request.max_macs, steps), tolerance


def _work_of(runs: Sequence[Run]) -> int:
    """Multiply-adds × images trained on. Unlike the clock, it gives the same number of steps every time."""
    return sum(
        max(0, success.cumulative_steps - (candidate.start.steps if candidate.start else 0))
        * candidate.genome.training.batch_size
        * success.cost.macs
        for run in runs
        for candidate, success in load_history(run).trained("search")
    )


def _selection(network: Network, request: SupermodelRequest, faculty: Faculty, reporter: Reporter) -> Selection | None:
    if request.selection == "none":
        return None
    reporter.say(f"Tuning {request.selection} skill selection.")
    tuner = Tuner(network, faculty.validation, faculty.coach.rng)
    static = request.selection == "static"
    selection = tuner.static(faculty.training, request.literal) if static else tuner.dynamic(request.literal)
    if selection is None:
        reporter.say("No setting of it helps on validation, so it stays off.")
    return selection
