"""Decide how much of a budget goes to pretrained networks, and to which backbones at which input sizes.

A first backbone is tried on a sample. If its last stage serves clearly better than the one before, the images are like
the photographs that it learnt from, and most of the budget goes to pretrained networks. Within their share, frozen
passes are taken from a list for as long as they fit. Fine-tuning gets the rest, if that is enough steps to pay.
"""

import math
import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from menndl.genome.interface import (
    BACKBONES,
    BANDWIDTHS,
    FILTER_COUNTS,
    RANDOM_FILTERS,
    Backbone,
    Genome,
    TransferFamily,
    Trunk,
    work_of_one_filter,
)
from menndl.store.trial import BackboneScores


class Choice(NamedTuple):
    """A backbone, and the range of input sizes at which it is worth its cost."""

    source: str
    smallest: int
    largest: int


FIRST = Choice("timm/efficientnet_b0.ra_in1k", 96, 160)
_ATTO, _TINY = "timm/convnext_atto.d2_in1k", "timm/convnext_tiny.fb_in22k"
_SMALL_DINO, _BASE_DINO = Choice("facebook/dinov2-small", 154, 224), Choice("facebook/dinov2-base", 196, 224)
# On photographs the best backbone that fits beats several lesser ones. On other images the best is not known.
_FOR_PHOTOGRAPHS = (_BASE_DINO, _SMALL_DINO._replace(smallest=126), Choice(_TINY, 96, 160), FIRST._replace(largest=224))
_FOR_OTHER_IMAGES = (FIRST, Choice(_ATTO, 96, 160), Choice(_TINY, 128, 224), _SMALL_DINO, _BASE_DINO)
_FOR_FINE_TUNING = (Choice(_TINY, 128, 224), Choice(_ATTO, 64, 224))
DEFAULT_SOURCES = tuple(dict.fromkeys(each.source for each in (*_FOR_OTHER_IMAGES, *_FOR_FINE_TUNING)))

# Shares of the budget: for photographs, and for other images where they are few, and many.
_SHARE_OF_PHOTOGRAPHS, _SHARE_OF_FEW, _SHARE_OF_MANY = 0.85, 0.45, 0.25
# The part of that share which frozen passes keep beside fine-tuning, with few images and with many.
_FROZEN_OF_FEW, _FROZEN_OF_MANY = 0.6, 0.2
# The last stage must have this share less loss, and by this many standard errors.
_CLEAR_GAIN, _CLEAR_ERRORS = 0.08, 1.5
# The fewest steps and epochs for which fine-tuning pays, those that it should have, and its cost in forward passes.
_FEWEST, _AMPLE, _TRAINING_COST = (200, 1), (400, 4), 3.3
_FOUNDING_HEADS, _MOST_SHARING = 4, 15
# A pass that has been begun stands in for one whose side is within this many pixels.
_NEAR_SIDE = 32
# Random filters: the numbers to choose from, their share of a budget, and the most that all labelled signals may pass.
_SHARE_OF_FILTERS, _MOST_FILTERS_TIMES_SIGNALS = 0.25, 2**22
_FILTER_BANDWIDTHS = (1.0, 2.0)


@dataclass(frozen=True)
class TransferPlan:
    """The pretrained part of a search. It lasts `seconds` on every worker, and a fine-tuning takes `tuning_seconds`.

    `pass_seconds` has each backbone's time for every image of the run, for one multiply-add on each.
    """

    heads: tuple[Genome, ...] = ()
    fine_tunings: tuple[Genome, ...] = ()
    seconds: float = 0.0
    tuning_seconds: float = 0.0
    tuning_epochs: float = 0.0
    pass_seconds: dict[str, float] = field(default_factory=dict)
    like_photographs: bool = False
    share: float = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self.heads or self.fine_tunings)


def looks_like_photographs(scores: BackboneScores) -> bool:
    last = max(readout.cut for readout in scores.losses)
    late, early = (
        min((losses for readout, losses in scores.losses.items() if (readout.cut == last) == wanted), key=sum)
        for wanted in (True, False)
    )
    gains = [before - after for before, after in zip(early, late, strict=True)]
    error = statistics.pstdev(gains) / math.sqrt(len(gains))
    return statistics.mean(gains) > max(_CLEAR_GAIN * statistics.mean(early), _CLEAR_ERRORS * error)


@dataclass(frozen=True)
class TransferPlanner:
    """Plan for `workers` that each have `seconds`, and a run of this many `images` in all.

    `seconds_per_mac` gives a backbone's speed, or None if it cannot be had. `named` is the user's own choice of one.
    """

    family: TransferFamily
    images: int
    workers: int
    seconds: float
    seconds_per_mac: Callable[[Backbone], float | None]
    named: Backbone | None = None
    epochs: float | None = None
    # The passes that an earlier job of the run has begun.
    begun: Collection[Trunk] = ()

    def plan(self, like_photographs: bool) -> TransferPlan:
        few = self.family.data_is_short
        share = _SHARE_OF_PHOTOGRAPHS if like_photographs or self.named else _SHARE_OF_FEW if few else _SHARE_OF_MANY
        seconds = share * self.seconds
        # On few photographs nothing beats a better frozen backbone, so those come first.
        frozen_part = 1 if few and like_photographs and not self.epochs else _FROZEN_OF_FEW if few else _FROZEN_OF_MANY
        passes = list(self._passes(frozen_part * seconds, like_photographs))
        left = seconds - sum(map(self._pass_seconds, passes)) / self.workers
        if not (tuned := self._to_fine_tune(left)):
            passes = list(self._passes(seconds, like_photographs))
        tunings, rounds, epochs = list[Genome](), 1, 0.0
        if tuned:
            rounds = max(1, round(math.sqrt(left / self._tuning_seconds(tuned, *_AMPLE))))
            epochs = self.epochs or left / rounds / self._tuning_seconds(tuned, 0, 1)
            tunings = list(self.family.fine_tunings(tuned, like_photographs, epochs))
        # The quickest pass goes first, so that there is a model early.
        heads = [head for whole in sorted(passes, key=self._pass_seconds) for head in self._founding_heads(whole)]
        sources = {each.trunk.source for each in (*heads, *tunings) if each.trunk}
        speeds = {each: self.images * (self.seconds_per_mac(self._backbone(each)) or 0) for each in sorted(sources)}
        return TransferPlan(
            tuple(heads), tuple(tunings), seconds, left / rounds, epochs, speeds, like_photographs, share
        )

    def _backbone(self, source: str) -> Backbone:
        return self.named or BACKBONES[source]

    def _options(self, choice: Choice) -> Iterator[Trunk]:
        """Yield a backbone at each allowed size, the largest first."""
        backbone = self._backbone(choice.source)
        if self.seconds_per_mac(backbone):
            sides = reversed(self.family.sides_between(backbone, choice.smallest, choice.largest))
            yield from (whole for side in sides if self.family.heads(whole := backbone.whole(side)))

    def _passes(self, seconds: float, like_photographs: bool) -> Iterator[Trunk]:
        choices = _FOR_PHOTOGRAPHS if like_photographs else _FOR_OTHER_IMAGES
        left, most = seconds * self.workers, seconds * min(self.workers, _MOST_SHARING)
        for choice in [Choice(self.named.source, 28, 224)] if self.named else choices:
            options = list(self._options(choice))
            if found := next((each for each in options if self._pass_seconds(each) <= min(left, most)), None):
                # Timings differ a little from job to job, which must not waste the features that are there.
                near = [each for each in options if abs(each.side - found.side) <= _NEAR_SIDE]
                found = next((each for each in near if each in self.begun), found)
                left -= self._pass_seconds(found)
                yield found

    def _to_fine_tune(self, seconds: float) -> Trunk | None:
        """Find the largest network that gets an ample training in this time, or else the smallest that gets enough."""
        choices = [Choice(self.named.source, 56, 224)] if self.named else _FOR_FINE_TUNING
        options = [whole for choice in choices for whole in self._options(choice)]
        if self.epochs:
            return next((each for each in options if self._tuning_seconds(each, 0, self.epochs) <= seconds), None)
        ample = next((each for each in options if self._tuning_seconds(each, *_AMPLE) <= seconds), None)
        return ample or next((each for each in options[-1:] if self._tuning_seconds(each, *_FEWEST) <= seconds), None)

    def _image_seconds(self, whole: Trunk) -> float:
        return self.family.macs(whole) * (self.seconds_per_mac(self._backbone(whole.source)) or math.inf)

    def _pass_seconds(self, whole: Trunk) -> float:
        return self.images * self._image_seconds(whole)

    def _tuning_seconds(self, whole: Trunk, steps: int, epochs: float) -> float:
        images = max(steps * self.family.batch_size, epochs * self.family.training)
        return _TRAINING_COST * images * self._image_seconds(whole)

    def _founding_heads(self, whole: Trunk) -> list[Genome]:
        """List a few heads, or one for each worker that is to share the pass."""
        heads = [head for bandwidth in BANDWIDTHS for head in self.family.heads(whole, bandwidth)]
        return heads[: min(max(_FOUNDING_HEADS, self.workers), _MOST_SHARING)]


def plan_random_filters(
    family: TransferFamily, signals: int, seconds: float, seconds_per_mac: float, begun: Collection[Trunk]
) -> TransferPlan:
    """Plan heads on as many random filters as half of their share pays for, since the speed is only a guess."""
    seconds, counts = seconds * _SHARE_OF_FILTERS, FILTER_COUNTS[family.problem.dims]
    one_filter = signals * work_of_one_filter(family.problem.image_shape) * seconds_per_mac
    most = min(seconds / 2 / one_filter, max(_MOST_FILTERS_TIMES_SIGNALS / family.labelled, counts[-1]))
    # A later job keeps the filters that there are, unless it can afford four times as many.
    kept = sorted((each.side for each in begun if 4 * each.side > most), reverse=True)
    for count in (*kept, *(each for each in counts if each <= most)):
        whole = Backbone(RANDOM_FILTERS, RANDOM_FILTERS).whole(count)
        if heads := tuple(head for bandwidth in _FILTER_BANDWIDTHS for head in family.heads(whole, bandwidth)):
            speeds = {RANDOM_FILTERS: count * one_filter / family.macs(whole)}
            return TransferPlan(heads, seconds=seconds, pass_seconds=speeds, share=_SHARE_OF_FILTERS)
    return TransferPlan()


def whole_of(trunk: Trunk) -> Trunk:
    """Give the frozen pass that a head's features come from."""
    return Backbone(trunk.source, trunk.architecture).whole(trunk.side)
