"""Wire pretrained networks into a search: get their weights, measure them on a worker, and plan their part.

For signals, random filters take their place.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from menndl.data.dataset import Manifest
from menndl.errors import DamagedFileError, MenndlError, warn
from menndl.evolution.budget import BudgetAccount
from menndl.evolution.master import Master
from menndl.evolution.plan import Planner
from menndl.evolution.transfer import TransferSearch
from menndl.evolution.transfer_plan import (
    FIRST,
    TransferPlan,
    TransferPlanner,
    looks_like_photographs,
    plan_random_filters,
    whole_of,
)
from menndl.evolution.workers import BackboneProbe
from menndl.genome.backbones import BACKBONES, Backbone
from menndl.genome.genes import SHORTEST_SHRUNK_SIDE, Trunk
from menndl.genome.random_filters import has_random_filters
from menndl.genome.space import Problem
from menndl.genome.transfer import TransferFamily
from menndl.report.progress import Reporter, transfer_line
from menndl.settings import Settings
from menndl.store.backbone_file import backbone_path, read_backbone, write_backbone
from menndl.store.history import History
from menndl.store.hub import UnreachableError, find_backbone, load_pretrained
from menndl.store.run import Run
from menndl.store.trial import BackboneScores, Speed
from menndl.support.signals import StopRequest
from menndl.task.inputs import INPUT_NOUNS

# Without a time budget the clock plays no part, so that a seed repeats. Every backbone is taken to have this speed.
_NOMINAL_SECONDS_PER_MAC = 4e-11
# Such a search of signals or volumes counts as this long at least, so that the smallest has random filters too.
_FEWEST_NOMINAL_SECONDS = 10
_SAMPLE_IMAGES, _FEWEST_SAMPLE_IMAGES, _TIMED_IMAGES, _SAMPLE_SHARE = 240, 48, 16, 0.03
_SAMPLE_SIDE, _MOST_NETWORKS_SHARE = 128, 2 / 3


def check_named_backbone(run: Run, settings: Settings) -> None:
    """Refuse a name or a folder that is no backbone, unless the run has its weights already."""
    if settings.pretrained not in ("auto", "none") and not run.backbones():
        find_backbone(settings.pretrained)


def require_images_for_backbone(settings: Settings, data: Manifest) -> None:
    if settings.pretrained not in ("auto", "none") and (dims := data.preprocessing.dims) != 2:
        raise MenndlError(
            f"Pretrained networks take images, and these are {INPUT_NOUNS[dims]}s. Leave out --pretrained."
        )


def restore_backbones(run: Run, settings: Settings, history: History) -> None:
    """Fetch again any weights that the run's networks draw on, if their file is gone or damaged."""
    trunks = (each.genome.trunk for each in history.candidates.values())
    for source in sorted({each.source for each in trunks if each and not has_random_filters(each)}):
        try:
            read_backbone(path := backbone_path(run.folder, source))
        except DamagedFileError:
            warn(f"{path} is gone or damaged, and is written again.")
            write_backbone(run.folder, load_pretrained(source if source in BACKBONES else settings.pretrained))


@dataclass
class Pretraining:
    """Prepare the pretrained part of one job. Only the master runs this, so only one process downloads."""

    run: Run
    settings: Settings
    data: Manifest
    problem: Problem
    master: Master
    stop: StopRequest
    reporter: Reporter
    _stored: dict[str, Backbone] = field(default_factory=dict)
    _offline: bool = False

    def search(
        self,
        history: History,
        numbers: Iterator[int],
        from_scratch: Planner,
        speed: Speed | None,
        used: BudgetAccount,
        deadline: float | None,
    ) -> TransferSearch | None:
        """Make the search, or return None if nothing pretrained takes part."""
        workers, networks, seconds_per_mac = from_scratch.workers, used.budget.networks, _NOMINAL_SECONDS_PER_MAC
        if deadline is not None and speed:
            # A first guess at a backbone's speed, from that of training the reference network.
            macs = self.problem.cost(from_scratch.genomes.reference()).macs
            seconds, seconds_per_mac = deadline - time.time() + used.seconds, speed.seconds(macs) / macs / 3
        else:
            seconds = (networks or 1) * from_scratch.usual_macs() * seconds_per_mac
        data, earlier = self.data, [each for each in history.candidates.values() if each.genome.trunk]
        labelled = len(data.train_targets)
        family = TransferFamily(self.problem, self._stored, labelled, labelled - len(data.validation_indices))
        named = self._named()
        planner = TransferPlanner(
            family,
            labelled + data.test_images,
            workers if deadline else 1,
            seconds,
            lambda backbone: seconds_per_mac,
            named,
            self.settings.epochs,
            {whole_of(each.genome.trunk) for each in earlier if each.genome.trunk and each.genome.is_frozen},
        )
        if self.problem.dims != 2:
            seconds = max(seconds, _FEWEST_NOMINAL_SECONDS * (deadline is None))
            plan = plan_random_filters(family, planner.images, seconds, seconds_per_mac, planner.begun)
        else:
            plan = self._plan(planner, seconds_per_mac, timed=deadline is not None)
        if not plan.is_empty:
            self.reporter.say(transfer_line(plan, data.preprocessing.image_shape[0], timed=deadline is not None))
        elif named:
            warn(f"{named.source} does not fit the budget or the limits, so every network is trained from scratch.")
        if plan.is_empty and not earlier:
            return None
        spent = sum(history.trials[each.id].seconds for each in earlier if each.id in history.trials) / workers
        reserved = max(0.0, deadline - time.time() - (plan.seconds - spent)) if deadline else 0.0
        share = min(plan.share, _MOST_NETWORKS_SHARE)
        most = math.inf if networks is None else max(round(share * networks), bool(named))
        refits = self.settings.refits(labelled, data.strata_count)
        return TransferSearch(self.settings, family, plan, history, numbers, workers, most, reserved, refits)

    def _named(self) -> Backbone | None:
        if self.settings.pretrained == "auto":
            return None
        stored = self.run.backbones()
        return read_backbone(stored[0]).backbone if stored else find_backbone(self.settings.pretrained)

    def _plan(self, planner: TransferPlanner, guess: float, timed: bool) -> TransferPlan:
        began, first = time.time(), planner.named or BACKBONES[FIRST.source]
        image_seconds = planner.family.macs(whole := first.whole(_SAMPLE_SIDE)) * guess
        if planner.named and not timed:
            # Asked for by name, with no clock to keep to, it gets at least a pass at a middling size.
            planner = replace(planner, seconds=max(planner.seconds, 2 * planner.images * image_seconds))
        too_small = not planner.named and min(self.problem.image_shape[1:]) < SHORTEST_SHRUNK_SIDE
        if too_small or planner.plan(like_photographs=True).is_empty:
            return TransferPlan()
        images = round(_SAMPLE_SHARE * planner.seconds / (2 * image_seconds))
        scores = self._try(first, whole, min(max(images, _FEWEST_SAMPLE_IMAGES), _SAMPLE_IMAGES))
        like_photographs = scores is not None and looks_like_photographs(scores)
        speeds: dict[str, float | None] = {}

        def note_speed(whole: Trunk, scores: BackboneScores | None) -> None:
            measured = scores.seconds_per_image / planner.family.macs(whole) if scores else None
            speeds[whole.source] = measured if timed else guess if whole.source in self._stored else None

        note_speed(whole, scores)
        guess = min(guess, speeds[first.source] or guess)
        # A backbone is fetched and timed only once a plan wants it, and the plan is then made again.
        while True:
            seconds = max(0.0, planner.seconds - timed * (time.time() - began))
            informed = replace(planner, seconds=seconds, seconds_per_mac=lambda each: speeds.get(each.source, guess))
            plan = informed.plan(like_photographs)
            trunks = (each.trunk for each in (*plan.heads, *plan.fine_tunings) if each.trunk)
            if not (untimed := next((each for each in trunks if each.source not in speeds), None)):
                return plan
            note_speed(whole := whole_of(untimed), self._try(BACKBONES[whole.source], whole, _TIMED_IMAGES))

    def _try(self, backbone: Backbone, whole: Trunk, images: int) -> BackboneScores | None:
        if not self._store(backbone):
            return None
        reply = self.master.ask_one(BackboneProbe(self.run.folder.resolve(), whole, images))
        if isinstance(reply, BackboneScores):
            return reply
        if self.settings.pretrained != "auto":
            raise MenndlError(f"A worker could not run {backbone.source}: {reply.cause}.")
        warn(f"A worker could not run {backbone.source}, so it is left out: {reply.cause}.")
        return None

    def _store(self, backbone: Backbone) -> bool:
        """Put a backbone's weights into the run, and tell whether they could be had."""
        named = self.settings.pretrained != "auto"
        with suppress(DamagedFileError):
            self._stored[backbone.source] = read_backbone(backbone_path(self.run.folder, backbone.source)).backbone
            return True
        try:
            with self.stop.at_once():
                name = self.settings.pretrained if named else backbone.source
                pretrained = load_pretrained(name, self.reporter.say, offline=self._offline)
        except (UnreachableError, DamagedFileError) as error:
            remedy = "Run `menndl download` on a machine that has a connection and shares this one's home folder."
            if named:
                raise MenndlError(f"{error} {remedy}" if backbone.source in BACKBONES else str(error)) from None
            if not self._offline:
                warn(f"{error} The search goes on without the pretrained networks that are not on disk. {remedy}")
            self._offline = True
            return False
        write_backbone(self.run.folder, pretrained)
        self._stored[backbone.source] = backbone
        return True
