import math
import random
import subprocess
import sys
from dataclasses import astuple, replace
from itertools import islice
from random import Random

import pytest
import torch
from helpers import NORM, POOL, RELU, conv, genome_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from menndl import MenndlError
from menndl.evolution import breeding
from menndl.genome.cnn import CnnFamily
from menndl.genome.designs import DESIGNS, at_cost, at_width, training_for, usual_training
from menndl.genome.expression import describe
from menndl.genome.genes import STAGE, Genome
from menndl.genome.layers import LAYER_TYPES
from menndl.genome.repair import repair
from menndl.genome.space import SEARCHED_TRAINING, Problem, SearchSpace
from menndl.genome.variation import random_genome
from menndl.graph.operations import tensor_shape
from menndl.nn.network import Network
from menndl.settings import Settings
from menndl.training.augmentation import resized

SPACES = (
    SearchSpace(max_macs=3_000_000),
    SearchSpace(max_parameters=20_000, min_convolutions=2, max_convolutions=3, max_dense=0),
    SearchSpace(layers=["conv", "activation"], channels=[4, 6], kernel=[3], stride=[1], readout=["mean"]),
)
problems = st.builds(
    Problem,
    st.one_of(
        st.tuples(st.integers(1, 5), st.integers(1, 33), st.integers(1, 33)),
        st.tuples(st.integers(1, 5), st.integers(1, 60)),
        st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(1, 9), st.integers(1, 16)),
    ),
    st.integers(2, 40),
    st.sampled_from(SPACES),
)
rngs = st.integers(0, 2**32).map(Random)
PROBLEM = Problem((3, 16, 16), 10, SearchSpace())


def vary(parents, mutations, problem, rng):
    return breeding.vary(CnnFamily(problem, 1000), parents, mutations, rng)


def descendant(problem, rng):
    genome = random_genome(problem, rng)
    for _ in range(rng.randrange(6)):
        parents = [genome, random_genome(problem, rng)][: rng.randint(1, 2)]
        genome = vary(parents, rng.randint(0, 4), problem, rng).genome
    return genome


@settings(max_examples=100)
@given(problems, rngs)
def test_every_descendant_trains_traces_and_costs_what_was_computed(problem, rng):
    genome = descendant(problem, rng)
    network, cost = Network(problem.graph(genome)).tuned_for("cpu"), problem.cost(genome)
    images = torch.randn(2, *tensor_shape(problem.image_shape)).movedim(1, -1).contiguous().movedim(-1, 1)
    network.initialise(images)
    with FlopCounterMode(display=False) as counter:
        logits = network(images)
    logits.sum().backward()
    assert logits.shape == (2, problem.outputs)
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert cost.parameters == sum(parameter.numel() for parameter in network.parameters())
    assert cost.macs == counter.get_total_flops() / 2 / len(images)
    if genome.training.resize:
        assert network(resized(images, 0)).shape == logits.shape
    # With gradients, thin inputs are padded by an operation of their own, and so round differently.
    with torch.no_grad():
        assert torch.equal(torch.fx.symbolic_trace(network.eval())(images), network(images))


@given(problems, rngs)
def test_descendants_keep_to_the_space(problem, rng):
    genome, space = descendant(problem, rng), problem.space
    assert repair(genome, problem) == genome
    assert space.min_convolutions <= genome.count("conv") <= genome.convolutions <= (space.max_convolutions or math.inf)
    assert genome.count("dense") <= space.max_dense
    assert problem.cost(genome).parameters <= problem.most_parameters
    assert problem.cost(genome).macs <= (space.max_macs or float("inf"))
    assert len({gene.id for gene in genome.genes}) == len(genome.genes)
    for gene in genome.genes:
        assert gene.kind in space.layers
        assert all(value in space.choices(name) for name, value in gene.settings.items())


@given(problems, rngs)
def test_json_round_trip(problem, rng):
    genome = descendant(problem, rng)
    again = Genome.from_json(genome.to_json())
    assert again == genome
    assert describe(again) == describe(genome)
    assert problem.graph(again) == problem.graph(genome)


@given(problems, rngs)
def test_layer_map_links_layers_of_one_kind(problem, rng):
    parents = [descendant(problem, rng), descendant(problem, rng)][: rng.randint(1, 2)]
    child = vary(parents, 3, problem, rng)
    before, after = ({gene.id: gene.kind for gene in genome.genes} for genome in (parents[0], child.genome))
    assert all(before[old] == after[new] for old, new in child.layer_map.items())
    assert vary(parents[:1], 0, problem, rng).layer_map == {gene_id: gene_id for gene_id in before}


def test_everything_evolves():
    rng, genome, seen = Random(0), genome_of(conv(16), RELU), []
    large = Problem((1, 48, 48), 10, SearchSpace())
    for _ in range(1500):
        genome = vary([genome], 1, large, rng).genome
        seen.append(genome)
    assert {gene.kind for genome in seen for gene in genome.genes} == set(LAYER_TYPES)
    assert len({genome.depth for genome in seen}) >= 5
    assert {genome.shrink for genome in seen} == {1, 2}
    assert len({genome.readout for genome in seen}) == len({genome.padding for genome in seen}) == 3
    settings = [gene.settings for genome in seen for gene in genome.genes]
    assert all(
        len({each.get(name) for each in settings} - {None}) > 1 for name in ("block", "blocks", "excite", "dilation")
    )
    for setting in SEARCHED_TRAINING:
        assert len({getattr(genome.training, setting) for genome in seen}) > 1, setting


def test_crossover_takes_early_stages_from_one_parent_and_late_ones_from_the_other():
    first, second = (genome_of(conv(width), POOL, conv(width), POOL, conv(width)) for width in (8, 16))
    children = [vary([first, second], 0, PROBLEM, Random(seed)).genome for seed in range(20)]
    widths = {tuple(gene.settings["channels"] for gene in child.genes if gene.kind == "conv") for child in children}
    assert widths == {(8, 16, 16), (8, 8, 16)}


def test_variation_depends_on_its_own_generator_alone():
    parents = [random_genome(PROBLEM, Random(seed)) for seed in (1, 2)]
    state = random.getstate()
    first = vary(parents, 2, PROBLEM, Random(3))
    assert random.getstate() == state
    random.seed(99)
    assert vary(parents, 2, PROBLEM, Random(3)) == first


def test_a_genome_reads_as_one_line():
    genome = genome_of(conv(16, 5, 2), NORM, RELU, ("residual", {"span": 1}), conv(16), POOL)
    assert describe(genome) == (
        "conv5x16/2 batchnorm relu skip1 conv3x16 maxpool global_mean | adamw lr*1 decay*1 batch64 smooth0"
    )


def test_repair_drops_layers_that_do_nothing():
    untidy = genome_of(conv(8), RELU, NORM, RELU, *[POOL] * 6, ("residual", {"span": 1}))
    assert describe(repair(untidy, PROBLEM)) == describe(genome_of(conv(8), RELU, NORM, *[POOL] * 4))


def test_limits_that_nothing_meets_are_named():
    with pytest.raises(MenndlError, match="max_parameters"):
        random_genome(replace(PROBLEM, space=SearchSpace(max_parameters=10)), Random(0))


@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (3, 32, 32), (1, 28, 100), (3, 224, 224), (20, 1, 64), (2, 1000), (1, 5, 28, 20)]
)
@pytest.mark.parametrize("design", DESIGNS)
def test_designs_scale_to_a_cost(design, shape):
    problem = Problem(shape, 7, SearchSpace())
    cheap, dear = (at_cost(design, macs, usual_training(5000), problem) for macs in (1e6, 2e8))
    assert problem.cost(cheap).macs < problem.cost(dear).macs < 4e8
    assert repair(dear, problem) == dear
    assert Network(problem.graph(cheap))(torch.randn(2, *tensor_shape(shape))).shape == (2, 7)


@pytest.mark.parametrize("shape", [(3, 1024, 1024), (1, 512, 512), (100, 64, 64)])
def test_large_images_do_not_shrink_a_design_to_nothing(shape):
    problem = Problem(shape, 7, SearchSpace())
    design = at_width(DESIGNS[0], 32, usual_training(5000), problem)
    assert max(gene.settings.get("channels", 0) for gene in design.genes) == 96


def test_importing_the_package_loads_neither_torch_nor_mpi():
    script = "import sys, menndl.cli.app; print(sorted({'torch', 'mpi4py', 'sklearn'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_circular_padding_makes_a_network_blind_to_circular_shifts():
    genome = genome_of(conv(8, 5), RELU, ("conv", {"channels": 8, "kernel": 3, "stride": 1, "dilation": 3}))
    images = torch.randn(4, 1, 1, 20)
    for padding, is_blind in (("circular", True), ("replicate", False), ("zeros", False)):
        network = Network(Problem((1, 1, 20), 3, SearchSpace()).graph(replace(genome, padding=padding)))
        assert torch.allclose(network(images), network(images.roll(7, 3)), atol=1e-6) == is_blind


def test_the_basic_space_gives_only_what_the_first_release_could():
    problem, rng = replace(PROBLEM, space=Settings(protocol="paper").searched_space()), Random(0)
    for genome in (descendant(problem, rng) for _ in range(30)):
        for node in problem.graph(genome).nodes:
            assert node.operation not in ("depthwise_conv", "channel_gate", "drop_path")
            assert not {"dilation", "padding", "circular"} & node.arguments.keys()
        assert not genome.count(STAGE) and astuple(genome.training)[8:] == (
            0,
            0,
            0,
            False,
            "linear",
            *[0] * 6,
            1,
            1,
            0,
            0,
        )


def test_a_space_that_has_a_setting_always_on_gives_it_to_every_genome():
    problem = replace(PROBLEM, space=SearchSpace(dilation=[2], padding=["circular"], mix=[0.5], max_convolutions=7))
    for genome in [*islice(CnnFamily(problem, 1000).designs(1e6, 5, timed=False), 9), descendant(problem, Random(0))]:
        assert {gene.settings["dilation"] for gene in genome.genes if gene.convolutions} == {2}
        assert (genome.padding, genome.training.mix, genome.convolutions <= 7) == ("circular", 0.5, True)


@pytest.mark.parametrize(
    ("images", "epochs", "rate"), [(300, 50, 2), (3000, 40, 2), (8000, 6, 1.25), (45_000, 1, 1), (51_200, 8, 0.5)]
)
def test_a_founders_rate_is_higher_on_few_images_and_lower_in_a_long_training(images, epochs, rate):
    assert training_for(images, epochs, False, True, True).learning_rate == pytest.approx(rate)
    assert training_for(images, epochs, False, False, True).learning_rate == 1


@pytest.mark.parametrize(("shape", "is_turned"), [((1, 12, 12), True), ((1, 4, 100), False), ((3, 100), False)])
def test_small_images_may_be_turned_and_rows_of_measurements_may_not(shape, is_turned):
    founder = next(CnnFamily(Problem(shape, 10, SearchSpace()), 1000).designs(1e6, 10, timed=True))
    assert founder.training.quarter_turns == founder.training.flip_vertical == is_turned


def test_a_genome_that_lacks_memory_for_its_smallest_batch_is_narrowed():
    roomy = Problem((3, 32, 32), 10, SearchSpace())
    genome = at_width(DESIGNS[0], 64, usual_training(1000), roomy)
    cramped = replace(roomy, batch_activations=20 * roomy.cost(genome).activations)
    repaired = repair(genome, cramped)
    assert repaired.training.batch_size * roomy.cost(repaired).activations <= cramped.batch_activations
    assert repair(repaired, cramped) == repaired
