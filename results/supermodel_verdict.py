"""Compare the Supermodel with its base model, plain ensembles and equal-compute controls, and tabulate all the runs.

A seed whose rows are in the table is not run again. Training cost is in multiples of one base model's multiply-adds.
"""

import argparse
import copy
import csv
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ensemble.combination import mean_prediction
from ensemble.supermodel import backbones
from ensemble.supermodel.layers import Layers, macs
from ensemble.supermodel.merging import Tolerance, merge
from ensemble.supermodel.paper.recipes import RECIPES
from ensemble.supermodel.paper.selection import Selection, SelectionTuner
from ensemble.supermodel.tracing import trace
from menndl.data.loading import load_dataset
from menndl.genome.genes import Training
from menndl.supermodel.compression import Compressor
from menndl.supermodel.training import SupermodelTraining
from menndl.training.examples import Examples, ImageSource

SETTING = ("data", "backbone", "seed")
COLUMNS = (*SETTING, "method", "members", "test_accuracy", "macs", "nonzero_weights", "training_cost")
PAPER_SPARSITY = 0.85
DROPOUT, DROPOUT_PASSES = 0.1, 16
Row = tuple[str, int, float, int, int, float]


def nonzero_weights(layers: Layers) -> int:
    return sum(int(layer.tensors["weight"].count_nonzero()) for layer in layers if layer.mixes)


class Study:
    """One data set and one seed. Every method trains with the same optimiser, batch size and augmentation."""

    def __init__(self, arguments: argparse.Namespace, seed: int) -> None:
        dataset, device = load_dataset(arguments.data), torch.device(arguments.device)
        data, rng = dataset.manifest, np.random.default_rng(0)
        self.shape, self.task, classes = data.preprocessing.image_shape, data.task, data.task.output_size
        labelled = Examples.all_of(ImageSource(dataset.train_images, data.preprocessing, device), data.train_targets)
        self.examples = labelled.only(np.delete(labelled.positions, data.validation_indices)).draw(
            arguments.images, rng
        )
        self.validation = labelled.only(data.validation_indices).draw(arguments.test_images, rng)
        test = Examples.all_of(ImageSource(dataset.test_images, data.preprocessing, device), data.test_targets)
        self.test = test.draw(arguments.test_images, rng)

        torch.manual_seed(seed)
        depth = {"depth": arguments.depth} if arguments.depth else {}
        design = partial(getattr(backbones, arguments.backbone), self.shape[0], classes, width=arguments.width, **depth)
        self.fresh: Callable[..., nn.Module] = lambda **changes: design(**changes).to(device)
        self.k, self.width, self.steps_taken = arguments.k, arguments.width, 0
        training = Training("muon", 1, 1, 128, 0, 0.125 * arguments.augment, arguments.augment)
        self.training = SupermodelTraining(self.task, training, np.random.default_rng(seed), self._count_step)
        self.member_trainer = self.training.member_trainer(
            self.fresh, self.examples, arguments.epochs, tolerance=Tolerance(0.1)
        )
        self.compressor = Compressor(self.examples, self.validation, self.training)
        self.steps = math.ceil(arguments.epochs * len(self.examples) / training.batch_size)
        self.layers = cache(partial(trace, image_shape=self.shape))
        self.logits = cache(self.test.logits)
        self.base_macs = macs(self.layers(self.fresh()))

    def _count_step(self, done: int, steps: int) -> None:
        self.steps_taken += 1

    def rows(self) -> Iterator[Row]:
        members = list(self.member_trainer.acquire(RECIPES["seeds"], self.k))
        yield self.ensemble("base model", members[:1], 1)
        yield self.ensemble("plain ensemble", members, self.k)
        yield self.union("plain ensemble", members, self.k)
        yield from self.literal_paper()
        for name in RECIPES:
            began = self.steps_taken
            taught = members if name == "seeds" else list(self.member_trainer.acquire(RECIPES[name], self.k))
            cost = self.k if name == "seeds" else (self.steps_taken - began) / self.steps
            yield from self.supermodels(f"Supermodel, {name}, unpruned", taught, cost, name == "seeds", literal=False)
        yield from self.compressed(members)
        yield from self.cheap_ensembles(members[0])

    def ensemble(self, method: str, members: Sequence[nn.Module], cost: float) -> Row:
        scores = mean_prediction(self.task, np.stack([self.logits(each) for each in members]), [1] * len(members))
        return self.row(method, len(members), scores, [self.layers(each) for each in members], cost)

    def union(self, method: str, members: Sequence[nn.Module], cost: float) -> Row:
        bound = np.any([self.task.decide(self.logits(each)) == self.test.targets for each in members], axis=0).mean()
        *_, cost_in_macs, weights, _ = self.ensemble(method, members, cost)
        return (
            f"{method}: union, an upper bound that needs the labels",
            len(members),
            bound,
            cost_in_macs,
            weights,
            cost,
        )

    def row(self, method: str, count: int, scores: np.ndarray, parts: Sequence[Layers], cost: float) -> Row:
        sizes = sum(map(macs, parts)), sum(map(nonzero_weights, parts))
        return method, count, self.task.score(scores, self.test.targets), *sizes, cost

    def supermodels(
        self, method: str, members: Sequence[nn.Module], cost: float, select: bool, literal: bool
    ) -> Iterator[Row]:
        traced = [self.layers(each) for each in members]
        merged = merge(traced, self.compressor.tolerance_for(traced))
        network = self.compressor.network(merged)
        logits = self.logits(network)
        yield self.row(method, len(members), logits, [merged], cost)
        if select:
            tuner = SelectionTuner(network, self.validation, self.training.rng)
            for kind, selection in (
                ("static", tuner.static(self.examples, literal)),
                ("dynamic", tuner.dynamic(literal)),
            ):
                yield self.row(f"{method}, {kind}", len(members), self.revised(network, selection), [merged], cost)

    def revised(self, network: nn.Module, selection: Selection | None) -> np.ndarray:
        logits = self.logits(network)
        return selection.revise(network, logits, self.test.read) if selection else logits

    def literal_paper(self) -> Iterator[Row]:
        """The paper's Table 4, and then its Table 2."""
        began, members, method = self.steps_taken, [], "Supermodel, as the paper"
        for member in replace(self.member_trainer, sparsity=PAPER_SPARSITY).acquire(RECIPES["errors"], self.k):
            members.append(member)
            cost = (self.steps_taken - began) / self.steps
            yield from self.supermodels(method, members, cost, select=len(members) == self.k, literal=True)
            yield self.union(method, members, cost)
        if len(members) < self.k:
            yield from list(self.supermodels(method, members, cost, select=True, literal=True))[1:]
        yield self.from_scratch("as wide as the paper's Supermodel", self.fresh(width=self.width * len(members)), cost)

    def from_scratch(self, method: str, network: nn.Module, cost: float, layers: Layers | None = None) -> Row:
        steps = math.ceil(cost * self.steps * self.base_macs / macs(layers or trace(network, self.shape)))
        self.training.train(network, self.examples, steps, trained=False)
        final = network.layers() if layers else self.layers(network)
        return self.row(f"from scratch, {method}", 1, self.logits(network), [final], cost)

    def compressed(self, members: Sequence[nn.Module]) -> Iterator[Row]:
        layers = self.compressor.within(
            [self.layers(each) for each in members], Tolerance(), self.base_macs, self.steps
        )
        # The teachers see each image once, and a forward pass is a third of a training step.
        cost = self.k + macs(layers) / self.base_macs + self.k / 3 / max(1, self.member_trainer.epochs)
        yield self.row("Supermodel, compressed", self.k, self.logits(self.compressor.network(layers)), [layers], cost)
        blank = self.compressor.network(tuple(layer.having(**initial_tensors(layer.tensors)) for layer in layers))
        yield self.from_scratch("the compressed Supermodel's layers", blank, cost, layers)
        yield self.from_scratch("the base design", self.fresh(), cost)

    def cheap_ensembles(self, base: nn.Module) -> Iterator[Row]:
        def cosine(progress: float) -> float:
            return (1 + math.cos(math.pi * progress)) / 2

        def triangle(progress: float) -> float:
            return 0.02 + 0.98 * (1 - abs(2 * progress - 1))

        snapshots = self.cycles(self.fresh(), self.k, self.steps, cosine, trained=False)
        yield self.ensemble("snapshot ensemble", snapshots, self.k)
        geometric = self.cycles(copy.deepcopy(base), self.k - 1, self.steps // 2, triangle, trained=True)
        yield self.ensemble("fast geometric ensemble", [base, *geometric], 1 + (self.k - 1) / 2)
        network = self.fresh(dropout=DROPOUT)
        self.training.train(network, self.examples, self.steps, trained=False)
        layers = self.layers(network)
        for layer in network.modules():
            if isinstance(layer, nn.Dropout):
                layer.register_forward_pre_hook(lambda dropout, _: setattr(dropout, "training", True))
        passes = np.stack([self.test.logits(network) for _ in range(DROPOUT_PASSES)])
        scores = mean_prediction(self.task, passes, [1] * DROPOUT_PASSES)
        yield (
            "MC-dropout",
            1,
            self.task.score(scores, self.test.targets),
            DROPOUT_PASSES * macs(layers),
            nonzero_weights(layers),
            1,
        )

    def cycles(
        self, network: nn.Module, count: int, steps: int, rate: Callable[[float], float], trained: bool
    ) -> list[nn.Module]:
        """A copy of the network at the end of each cycle of the learning rate."""
        copies = []

        def keep(done: int) -> None:
            if done % steps == 0:
                copies.append(copy.deepcopy(network).eval())

        self.training.train(
            network,
            self.examples,
            count * steps,
            trained=trained,
            rate=lambda at: rate(at * count % 1),
            after_step=keep,
        )
        return copies


def initial_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As torch would start a layer of this shape."""
    ones = ("weight", "variance")
    blank = {key: torch.full_like(value, float(key in ones)) for key, value in tensors.items()}
    if "weight" in blank and "mean" not in blank:
        nn.init.kaiming_uniform_(blank["weight"], a=math.sqrt(5))
    return blank


def print_summary(rows: list[dict[str, str]]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["data"], row["backbone"], row["method"], row["members"]].append(row)
    print("| Data | Backbone | Method | Members | Test, % | Multiply-adds | Non-zero weights | Training cost |")
    print("|---" * 8 + "|")
    for key, group in sorted(groups.items(), key=lambda item: item[0][:2]):
        scores = [100 * float(row["test_accuracy"]) for row in group]
        spread = f" ± {statistics.stdev(scores):.1f}" if scores[1:] else ""
        cost_in_macs, weights, cost = (statistics.mean(float(row[name]) for row in group) for name in COLUMNS[-3:])
        sizes = f"{cost_in_macs / 1e6:.1f}M | {weights:,.0f} | {cost:.1f}"
        print(f"| {' | '.join(key)} | {statistics.mean(scores):.1f}{spread} | {sizes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="each with a test set")
    parser.add_argument("--backbone", choices=("vgg16", "wide_resnet", "resnet164"), default="wide_resnet")
    parser.add_argument("--width", type=int, default=8, help="channels of the first stage")
    parser.add_argument("--depth", type=int, help="of a residual backbone; by default its full depth")
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--test-images", type=int, default=2000, help="and as many for validation")
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--augment", action="store_true", help="with shifts and flips")
    parser.add_argument("-k", type=int, default=4)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--table", type=Path, default=Path("results/supermodel.csv"))
    arguments = parser.parse_args()
    if not arguments.table.exists():
        arguments.table.write_text(",".join(COLUMNS) + "\n")
    done = {tuple(row[name] for name in SETTING) for row in csv.DictReader(arguments.table.read_text().splitlines())}
    backbone = f"{arguments.backbone} width {arguments.width}" + (
        f" depth {arguments.depth}" if arguments.depth else ""
    )
    for seed in arguments.seeds:
        for data in arguments.data:
            if (setting := (data.stem, backbone, str(seed))) not in done:
                study = Study(argparse.Namespace(**vars(arguments) | {"data": data}), seed)
                rows = [(*setting, *(round(x, 4) if isinstance(x, float) else x for x in row)) for row in study.rows()]
                with arguments.table.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerows(rows)
    print_summary(list(csv.DictReader(arguments.table.read_text().splitlines())))


if __name__ == "__main__":
    main()
