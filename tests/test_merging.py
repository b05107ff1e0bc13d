import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import RELU, TRAINING, conv, genome_of
from hypothesis import given, settings
from test_genome import descendant, problems, rngs
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from ensemble.errors import EnsembleError
from ensemble.supermodel.backbones import resnet164, vgg16, wide_resnet
from ensemble.supermodel.compression import compress, without_twins
from ensemble.supermodel.layers import macs
from ensemble.supermodel.merging import Tolerance, merge
from ensemble.supermodel.network import SkillNetwork, build
from ensemble.supermodel.tracing import trace
from menndl.genome.expression import to_graph
from menndl.genome.genes import STAGE
from menndl.graph.operations import tensor_shape
from menndl.nn.network import Network
from menndl.supermodel.conversion import to_network

SHAPE = (3, 12, 12)
IMAGES = torch.randn(96, *SHAPE, generator=torch.Generator().manual_seed(0))
BACKBONES = [partial(vgg16, width=2), partial(wide_resnet, width=6, depth=16), partial(resnet164, width=2, depth=20)]
close = partial(assert_close, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def settled(network, images=IMAGES):
    """With norms that differ from channel to channel, as after training."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.GroupNorm | nn.LayerNorm):
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.2)
            layer.momentum = 1.0
    network.train()(images)
    return network.eval()


def small(norm=nn.BatchNorm2d):
    return settled(
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 12, 3), norm(12), nn.GELU(), nn.Flatten(), nn.Linear(12 * 16, 5)),
        )
    )


def merged(networks, **rule):
    return merge([trace(network, SHAPE) for network in networks], Tolerance(**rule))


def logits(layers, images=IMAGES):
    return build(layers, images)(images)


def counted_macs(network, images):
    with FlopCounterMode(display=False) as counter:
        network(images[:1])
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("designs", [*([each] * 2 for each in BACKBONES), BACKBONES])
def test_the_merge_gives_the_mean_logits_at_the_sum_of_the_costs(designs):
    members = [settled(design(3, 5)) for design in designs]
    layers = merged(members)
    close(logits(layers), torch.stack([member(IMAGES) for member in members]).mean(0))
    assert macs(layers) == sum(counted_macs(member, IMAGES) for member in members)


@settings(max_examples=10)
@given(problems, rngs)
def test_any_genomes_merge_compress_and_become_a_stored_graph(problem, rng):
    members = [Network(problem.graph(descendant(problem, rng))) for _ in range(2)]
    shape = members[0].graph.input_shape
    images = torch.randn(16, *tensor_shape(shape))
    for member in members:
        member.initialise(images, as_identity=False)
        settled(member, images)
    layers = merge([trace(member, images.shape[1:]) for member in members])
    close(to_network(layers, shape)(images), (members[0](images) + members[1](images)) / 2, atol=1e-3)

    budget = int(0.8 * macs(layers))
    smaller = compress(layers, budget, images)
    network = to_network(smaller, shape)
    assert counted_macs(network, images) == network.graph.cost().macs <= budget
    close(network(images), logits(smaller, images), atol=1e-3)


@torch.no_grad()
def permuted(network):
    """For `small`."""
    twin, first, second = copy.deepcopy(network), torch.randperm(8), torch.randperm(12)
    for layers, order in ((twin[:2], first), (twin[4:6], second)):
        for tensor in layers.state_dict().values():
            tensor.copy_(tensor[order] if tensor.ndim else tensor)
    twin[4].weight.copy_(twin[4].weight[:, first])
    twin[8].weight.copy_(twin[8].weight.view(5, 12, 16)[:, second].flatten(1))
    return twin


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.GroupNorm, 1)])
def test_a_permuted_copy_adds_nothing(norm):
    network = small(norm)
    alone, both = merged([network]), merged([network, permuted(network)])
    assert [layer.width for layer in both] == [layer.width for layer in alone]
    assert macs(both) == counted_macs(network, IMAGES)
    close(logits(both), network(IMAGES))


def test_a_permuted_copy_of_a_residual_network_adds_nothing():
    network = settled(wide_resnet(3, 5, width=6, depth=10))
    twin, orders = copy.deepcopy(network), {width: torch.randperm(width) for width in (6, 12, 24)}
    for tensor in twin.state_dict().values():
        for axis, length in enumerate(tensor.shape[:2]):
            if length in orders:
                tensor.copy_(tensor.index_select(axis, orders[length]))
    layers = merged([network, twin])
    assert macs(layers) == counted_macs(network, IMAGES)
    close(logits(layers), network(IMAGES))


def test_shared_first_layers_are_computed_once():
    first, second = small(), small()
    second[:2].load_state_dict(first[:2].state_dict())
    layers = merged([first, second])
    assert macs(layers) == 2 * counted_macs(first, IMAGES) - counted_macs(first[:1], IMAGES)
    close(logits(layers), (first(IMAGES) + second(IMAGES)) / 2)


def test_tau_decides_what_is_a_twin_and_a_skill_includes_its_norm():
    network = small()
    near, one = copy.deepcopy(network), counted_macs(network, IMAGES)
    for weight in near.parameters():
        weight.data *= 1.05
    assert [macs(merged([network, near], tau=tau)) for tau in (0.04, 0.06)] == [2 * one, one]
    assert [macs(merged([network, near], tau=tau, absolute=True)) for tau in (1e-4, 0.08)] == [2 * one, one]
    near[1].bias.data += 5
    assert macs(merged([network, near], tau=0.06)) == 2 * one


def test_units_that_respond_alike_are_matched_though_their_weights_differ():
    network = small()
    scaled = copy.deepcopy(network)
    scaled[1].weight.data *= 3
    scaled[1].bias.data *= 3
    scaled[4].weight.data /= 3
    layers = merged([network, scaled])
    matched = without_twins(layers, IMAGES)
    assert macs(layers) == 2 * counted_macs(network, IMAGES)
    assert macs(matched) == counted_macs(network, IMAGES) + 12 * 16 * 5
    close(logits(matched), network(IMAGES), atol=1e-3)


def test_compression_removes_the_channels_that_others_make_up_for():
    network = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    # Three colours give only three independent channels.
    budget = counted_macs(network, IMAGES) * 3 // 8
    layers = compress(merged([network]), budget, IMAGES)
    assert layers[0].width == 3
    close(logits(layers), network(IMAGES), atol=0.01)


def test_a_budget_below_the_thinnest_network_is_refused():
    with pytest.raises(EnsembleError, match="no channel left to remove"):
        compress(merged([small()]), 10, IMAGES)


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding="same"), nn.Linear(32, 5)

    def forward(self, images):
        early = self.first(images)
        late = self.second(functional.relu(early, inplace=True)) + early
        pooled = functional.avg_pool2d(torch.cat([late + late, early], 1), 5)
        return self.out(pooled.view(pooled.size(0), -1))


def test_functions_concatenation_and_work_in_place_merge_and_the_result_is_saved(tmp_path):
    members = [Handwritten(), Handwritten()]
    build(merged(members), IMAGES).save(tmp_path / "merged.pt")
    close(SkillNetwork.load(tmp_path / "merged.pt")(IMAGES), (members[0](IMAGES) + members[1](IMAGES)) / 2)


@pytest.mark.parametrize("layer", [nn.PReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.GroupNorm(2, 8)])
def test_a_layer_that_cannot_be_merged_is_named(layer):
    network = small()
    network[2] = layer
    with pytest.raises(EnsembleError, match=rf"layer '2' \({type(layer).__name__}\)"):
        trace(network, SHAPE)


@pytest.mark.parametrize("shape", [SHAPE, (3, 24), (3, 2, 9, 8)])
@pytest.mark.parametrize("block", ["plain", "residual", "bottleneck", "inverted"])
def test_every_kind_of_stage_merges_compresses_trains_and_is_stored(block, shape):
    images = torch.randn(len(IMAGES), *tensor_shape(shape))
    stage = {
        "block": block,
        "blocks": 2,
        "channels": 12,
        "kernel": 3,
        "stride": 2,
        "activation": "silu",
        "excite": True,
    }
    layers = conv(8), RELU, ("squeeze_excite", {}), (STAGE, stage | {"dilation": 2})
    genome = replace(genome_of(*layers, training=replace(TRAINING, drop_path=0.2)), padding="circular")
    members = [settled(Network(to_graph(genome, shape, 5)), images) for _ in range(2)]
    both = merge([trace(each, images.shape[1:]) for each in members])
    assert macs(both) == 2 * members[0].graph.cost().macs == 2 * macs(merge([trace(members[0], images.shape[1:])] * 2))
    close(to_network(both, shape)(images), (members[0](images) + members[1](images)) / 2)

    smaller = compress(both, macs(both) // 2, images)
    network = to_network(smaller, shape)
    assert counted_macs(network, images) == network.graph.cost().macs <= macs(both) // 2
    close(network(images), logits(smaller, images))
    (student := build(smaller, images).train())(images).sum().backward()
    assert all(weight.grad is not None for weight in student.parameters())
