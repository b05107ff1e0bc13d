"""Score a trained network by the run's metric, and write its file."""

import hashlib
import socket
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ensemble.combination import calibrated_on
from menndl.data.dataset import Manifest
from menndl.settings import Settings
from menndl.store.backbone_file import backbone_path, read_backbone
from menndl.store.checkpoint_file import TrainingState
from menndl.store.migrations import may_show_an_example
from menndl.store.network_file import TrainedNetwork, stored_trial, write_network
from menndl.store.run import Run
from menndl.store.trial import Candidate, Success, Trial
from menndl.task.segmentation import Segmentation
from menndl.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class Recorder:
    """`importance` is the weight of each labelled image in a loss."""

    run: Run
    data: Manifest
    settings: Settings
    importance: np.ndarray
    device: torch.device

    def calibrated_loss(self, logits: np.ndarray, positions: np.ndarray) -> float:
        task, targets = self.data.task, self.data.train_targets[positions]
        losses = task.losses(calibrated_on(task, task.link(logits), targets), targets)
        return float(np.average(losses, weights=self.importance[positions]))

    def _balanced(self, trained: TrainedNetwork, judged: str, positions: np.ndarray) -> TrainedNetwork:
        """Shift the classifier's bias, and the logits with it, so that its decisions suit a balanced metric."""
        task, targets = self.data.task, self.data.train_targets
        offsets = task.balancing_offsets(trained.logits[judged], targets[positions], np.bincount(targets))
        # A bag has these for each of its trainings.
        scale = next((node.arguments["factor"] for node in trained.graph.nodes if node.name.endswith("logits")), 1.0)
        biases = {name: each for name, each in trained.weights.items() if name.endswith("classifier.bias")}
        shifted = {name: (each + offsets / scale).astype(np.float32) for name, each in biases.items()}
        logits = {split: each + offsets.astype(np.float32) for split, each in trained.logits.items()}
        return replace(trained, weights={**trained.weights, **shifted}, logits=logits)

    def store(
        self,
        candidate: Candidate,
        trained: TrainedNetwork,
        state: TrainingState,
        latency: float | None,
        stopwatch: Stopwatch,
    ) -> Trial:
        task, trunk, out_of_fold = self.data.task, candidate.genome.trunk, "out_of_fold" in trained.logits
        judged, positions = (
            ("out_of_fold", np.arange(len(self.importance)))
            if out_of_fold
            else ("validation", trained.validation_indices)
        )
        if self.settings.balances_classes:
            trained = self._balanced(trained, judged, positions)
        logits, targets = trained.logits["validation"], self.data.train_targets[trained.validation_indices]
        fitness, score = (
            task.metric(metric := self.settings.metric)(logits, targets),
            task.score(task.link(logits), targets),
        )
        if isinstance(task, Segmentation):
            exactly = partial(task.of_overlaps, trained.logits["overlaps"])
            fitness, score = exactly(metric) if metric in task.fitness_metrics else fitness, exactly(task.score_name)
        checked = ({"flip": trained.flipped} if candidate.training.flip else {}) | state.symmetries
        has_loss = self.settings.uses_predictor or trunk is not None or out_of_fold
        needs_validation_loss = self.settings.shares_validation and (out_of_fold or not has_loss)
        success = Success(
            fitness,
            score,
            state.step,
            trained.graph.cost(),
            hashlib.sha256(logits.tobytes()).hexdigest()[:16],
            loss=self.calibrated_loss(trained.logits[judged], positions) if has_loss else None,
            latency=latency,
            out_of_fold=out_of_fold,
            pretrained=trunk is not None or candidate.genome.spectrogram,
            score_name=task.score_name,
            method=trained.method,
            cut_short=trained.cut_short,
            unused_augmentations=tuple(name for name, used in checked.items() if not used),
            validation_loss=self.calibrated_loss(logits, trained.validation_indices) if needs_validation_loss else None,
            pace=trained.pace,
        )
        trained = replace(trained, symmetries={name: bool(used) for name, used in state.symmetries.items()})
        if trunk and trunk.is_pretrained:
            trained = replace(trained, origin=read_backbone(backbone_path(self.run.folder, trunk.source)).origin)
        trial = Trial(candidate.id, socket.gethostname(), str(self.device), stopwatch.seconds(), success)
        trial = replace(trial, workers=stopwatch.workers, earlier_seconds=stopwatch.earlier_seconds)
        path = self.run.network(candidate.id)
        # A worker that was given up for lost may have been overtaken. The first file stands, unless it is outdated.
        if (earlier := stored_trial(path, candidate)) and not may_show_an_example(path):
            return earlier
        write_network(path, candidate, trial, trained, self.data)
        return replace(trial, file_bytes=path.stat().st_size)
