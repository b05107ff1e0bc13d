from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import NORM, POOL, RELU, TRAINING, conv, genome_of
from torch.utils._python_dispatch import TorchDispatchMode

from menndl.data.dataset import Preprocessing
from menndl.genome.expression import to_graph
from menndl.nn.inheritance import inherit
from menndl.nn.network import Network
from menndl.store.checkpoint_file import read_checkpoint, write_checkpoint
from menndl.store.trial import Candidate, Rung, Schedule
from menndl.training import trainer as trainer_module
from menndl.training.augmentation import augmented, resized
from menndl.training.examples import ImageSource, predict_logits
from menndl.training.step import Pace, learning_rate
from menndl.training.trainer import DivergedError, Trainer, TrainingData

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
SMALL = (conv(16), NORM, RELU, ("dropout", {"dropout": 0.1}), conv(32), POOL, NORM, RELU)


def data_of(images, labels, device="cpu"):
    preprocessing = Preprocessing((1, 8, 8), (float(images.mean()),), (float(images.std()),), tuple(range(10)))
    source = ImageSource(images[..., None], preprocessing, torch.device(device))
    return TrainingData(source, labels, np.arange(200, len(labels)), np.arange(200))


def trainer_for(data, steps, rungs=(), **training):
    genome = genome_of(*SMALL, readout="flatten", training=replace(TRAINING, **training))
    torch.manual_seed(0)
    network = Network(to_graph(genome, (1, 8, 8), 10))
    candidate = Candidate("a-000000", "search", genome, 0, Schedule(steps, rungs=rungs), "a-000000")
    return Trainer(network, candidate, data), network, candidate


def discard(checkpoint):
    pass


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimiser", ["sgd", "adamw", "muon"])
def test_each_optimiser_learns(digits, optimiser, device):
    data = data_of(digits["x_train"], digits["y_train"], device)
    trainer, network, _ = trainer_for(data, 100, optimiser=optimiser)
    trainer.train(None, discard)
    assert (predict_logits(network, data.source, data.validation).argmax(1) == data.labels[:200]).mean() > 0.93
    assert [step for step, _ in trainer.position.learning_curve] == [18, 36, 54, 72, 90, 100]


@pytest.mark.parametrize("optimiser", ["sgd", "adamw", "muon"])
def test_a_training_resumed_from_its_checkpoint_ends_with_the_same_weights(digits, optimiser, tmp_path):
    data, training = data_of(digits["x_train"], digits["y_train"]), {"optimiser": optimiser, "shift": 0.125}
    whole, whole_network, candidate = trainer_for(data, 50, **training)
    assert whole.train(None, discard)

    for pause_at in (7, 18, 40, None):
        resumed, network, _ = trainer_for(data, 50, **training)
        if checkpoint := read_checkpoint(tmp_path / "last.h5", candidate):
            resumed.restore(checkpoint)
        save = partial(write_checkpoint, tmp_path / "last.h5", candidate)
        finished = resumed.train(None, save, lambda: resumed.position.step == pause_at)  # noqa: B023
        assert (finished, resumed.position.step) == (pause_at is None, pause_at or 50)
    np.testing.assert_equal(network.weights(), whole_network.weights())
    assert resumed.position == whole.position
    assert read_checkpoint(tmp_path / "last.h5", replace(candidate, seed=1)) is None


def test_checkpoints_do_not_wait_for_the_end_of_an_epoch(digits, monkeypatch):
    monkeypatch.setattr(trainer_module, "CHECKPOINT_SECONDS", 0)
    trainer, *_ = trainer_for(data_of(digits["x_train"], digits["y_train"]), 4)
    steps = []
    trainer.train(None, lambda checkpoint: steps.append(checkpoint.position.step))
    assert steps == [1, 2, 3]


@pytest.mark.parametrize(("bars", "steps"), [((1.1, 0), 10), ((0, 1.1), 20), ((None, 0.2), 40)])
def test_a_training_stops_at_the_first_rung_that_it_misses(digits, bars, steps):
    rungs = (Rung(0.25, bars[0]), Rung(0.5, bars[1]))
    trainer, *_ = trainer_for(data_of(digits["x_train"], digits["y_train"]), 40, rungs)
    trainer.train(None, discard)
    assert (trainer.position.step, trainer.position.progress) == (steps, steps / 40)
    assert len(trainer.position.rung_scores) == min(2, steps // 10)


def test_resizing_ends_at_full_size_and_spares_short_sides():
    images = torch.zeros(2, 3, 10, 40).contiguous(memory_format=torch.channels_last)
    assert [resized(images, progress).shape[2:] for progress in (0, 0.3, 0.5)] == [(10, 20), (10, 30), (10, 40)]
    assert resized(images, 0).is_contiguous(memory_format=torch.channels_last)


def test_divergence_is_caught(digits):
    trainer, *_ = trainer_for(data_of(digits["x_train"], digits["y_train"]), 100, optimiser="sgd", learning_rate=1e30)
    with pytest.raises(DivergedError, match="by step 18"):
        trainer.train(None, discard)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_epoch_reads_one_value_back_from_the_device(digits, dtype, monkeypatch):
    """In float16, as on a Volta GPU, the loss is scaled."""
    monkeypatch.setattr("menndl.training.step.training_dtype", lambda device: dtype)

    class CountReads(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    trainer, *_ = trainer_for(data_of(digits["x_train"], digits["y_train"]), 36, optimiser="muon", shift=0.125)
    with CountReads() as counter:
        trainer.train(None, discard)
    assert counter.reads == 2
    assert trainer.position.learning_curve[-1][1] < 1.9


@pytest.mark.parametrize("symmetric", [False, True])
def test_flips_are_used_only_if_they_keep_the_labels(digits, symmetric):
    images = digits["x_train"].copy()
    if symmetric:
        images[::2] = images[::2, :, ::-1]
    trainer, *_ = trainer_for(data_of(images, digits["y_train"]), 150, flip=True)
    trainer.train(None, discard)
    assert trainer.position.flip is symmetric


def test_shifts_move_an_image_by_at_most_the_limit():
    images = torch.zeros(64, 1, 16, 16)
    images[:, :, 8, 8] = 1
    rows, columns = augmented(images, 0.125, False, np.random.default_rng(0)).nonzero()[:, 2:].T
    assert len(rows) == 64
    assert 1 < len(set(rows.tolist())) <= 5
    assert set(rows.tolist() + columns.tolist()) <= set(range(6, 11))


def test_the_schedule_anneals_by_the_clock_when_the_steps_would_take_too_long():
    now = [0.0]
    pace = Pace(steps=1000, done=0.5, seconds=10, clock=lambda: now[0])
    now[0] = 5
    assert (pace.progress(501), pace.progress(900)) == (0.75, 0.9)
    now[0] = 10
    assert learning_rate(pace.progress(502)) == pytest.approx(0.001)


def test_whitening_decorrelates_patches():
    genome = genome_of(("whiten", {"patch": 2, "stride": 2}), conv(8))
    network, images = Network(to_graph(genome, (2, 8, 8), 3)), torch.randn(500, 2, 8, 8).cumsum(2)
    network.initialise(images)
    outputs = network.whiten_0(images)[:, :8].permute(1, 0, 2, 3).flatten(1)
    assert torch.allclose(outputs @ outputs.T / outputs.shape[1], torch.eye(8), atol=0.02)


@pytest.mark.parametrize("readout", ["mean", "flatten"])
@pytest.mark.parametrize("layer", [0, 4])
@pytest.mark.parametrize("change", [{"channels": 48}, {"kernel": 5}])
def test_a_widened_child_computes_what_its_parent_did(change, layer, readout):
    genome = genome_of(*SMALL, readout=readout)
    child_genome = genome.with_gene(genome.features[layer].having(**change))
    parent, child = (Network(to_graph(each, (1, 8, 8), 10)) for each in (genome, child_genome))
    images = torch.randn(16, 1, 8, 8)
    parent(images)
    inherit(child, parent.weights(), {gene.id: gene.id for gene in genome.genes})
    assert torch.allclose(child.eval()(images), parent.eval()(images), atol=1e-5)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i8", "f2", "f4", "f8", "?"])
def test_batches_are_normalised_channels_last_and_leave_the_images_alone(dtype):
    images = np.random.default_rng(0).integers(0, 100, (6, 4, 5, 2)).astype(dtype)
    before = images.copy()
    source = ImageSource(images, Preprocessing((2, 4, 5), (1.0, 2.0), (4.0, 8.0), (0, 1)), torch.device("cpu"))
    batch = source.batch(source.indices(np.array([4, 1])))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_allclose(batch.permute(0, 2, 3, 1), (images[[4, 1]].astype(float) - (1, 2)) / (4, 8))
    np.testing.assert_array_equal(images, before)


@pytest.mark.parametrize("channels", [1, 3, 7, 12])
def test_a_strided_pointwise_convolution_of_few_channels_has_the_right_gradient(channels):
    graph = to_graph(genome_of(conv(16, kernel=1, stride=2), RELU), (channels, 9, 28), 10)
    network, images = Network(graph).tuned_for("cpu"), torch.randn(64, 9, 28, channels).permute(0, 3, 1, 2)
    reference = torch.nn.Conv2d(channels, 16, 1, 2).double()
    reference.load_state_dict(network.conv_0.state_dict())
    for layer in (network.conv_0, reference):
        layer(images.to(layer.weight.dtype)).square().mean().backward()
    torch.testing.assert_close(network.conv_0.weight.grad, reference.weight.grad.float())
