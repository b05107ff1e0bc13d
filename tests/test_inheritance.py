"""Children that start from a parent's weights, and the lineages that they form."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from helpers import NORM, POOL, RELU, TRAINING, conv, editing, genome_of
from test_merging import settled

from menndl.genome.designs import DESIGNS, at_width
from menndl.genome.expression import describe
from menndl.genome.genes import Gene
from menndl.genome.space import Problem, SearchSpace
from menndl.genome.variation import add_block
from menndl.graph.operations import tensor_shape
from menndl.nn.inheritance import inherit
from menndl.nn.network import Network
from menndl.store.history import load_history
from menndl.store.network_file import read_weights
from menndl.store.run import Run
from menndl.store.trial import Schedule, Start
from menndl.training.trials import TrialRunner

PROBLEM = Problem((3, 12, 12), 10, SearchSpace())
SMALL = (conv(16), NORM, RELU, ("dropout", {"dropout": 0.1}), conv(32), POOL, NORM, RELU)
HEAD = (Gene(20, *NORM), Gene(21, "dense", {"units": 32}), Gene(22, *RELU))
GENOMES = [
    *(at_width(design, 16, TRAINING, PROBLEM) for design in DESIGNS),
    *(replace(genome_of(*SMALL, readout=readout), head=head) for readout in ("mean", "flatten") for head in ((), HEAD)),
]


def network_of(genome, problem, seed):
    """Each seed gives other weights, and another sample to fit the whitening on."""
    torch.manual_seed(seed)
    network, images = Network(problem.graph(genome)), torch.randn(8, *tensor_shape(problem.image_shape)).cumsum(2)
    network.initialise(images, as_identity=seed > 0)
    return network, images


def assert_same_function(genome, child_genome, problem=PROBLEM):
    (parent, images), (child, _) = network_of(genome, problem, 0), network_of(child_genome, problem, 1)
    inherit(child, settled(parent, images).weights(), {gene.id: gene.id for gene in genome.genes})
    torch.testing.assert_close(child.eval()(images), parent(images), atol=1e-4, rtol=1e-3, msg=describe(child_genome))


@pytest.mark.parametrize("genome", GENOMES, ids=describe)
def test_any_wider_layer_or_larger_kernel_keeps_the_function(genome):
    changes = [gene.having(kernel=5) for gene in genome.genes if gene.kind == "conv"] + [
        gene.having(**{name: gene.settings[name] + 5})
        for gene in genome.genes
        for name in gene.settings.keys() & {"channels", "units"}
    ]
    for child in [genome, *map(genome.with_gene, changes)]:
        assert_same_function(genome, child)


@pytest.mark.parametrize("genome", GENOMES, ids=describe)
def test_an_added_convolution_starts_as_the_identity(genome):
    parent, _ = network_of(genome, PROBLEM, 0)
    child, _ = network_of(add_block(genome, PROBLEM.space, Random(0)), PROBLEM, 1)
    inherit(child, parent.weights(), {gene.id: gene.id for gene in genome.genes})
    added = child.get_submodule(f"conv_{genome.next_id()}")
    values = torch.randn(2, added.in_channels, 4, 4)
    torch.testing.assert_close(added(values), values)


def test_whitening_of_another_patch_size_is_fitted_afresh():
    genome = GENOMES[0]
    (parent, _), (child, _) = (
        network_of(genome.with_gene(genome.features[0].having(patch=patch)), PROBLEM, patch) for patch in (2, 3)
    )
    fitted = child.whiten_0.weight.clone()
    inherit(child, parent.weights(), {gene.id: gene.id for gene in genome.genes})
    assert torch.equal(child.whiten_0.weight, fitted)


def test_a_workers_first_step_leaves_inherited_weights_at_their_scale(run):
    parent, success = load_history(Run(run)).best()
    with editing(Run(run).network(parent.id)) as file:
        for name, weight in file["weights"].items():
            weight[...] = weight[...] * (3 if name.startswith("conv") else 1)
        before = {name: weight[...] for name, weight in file["weights"].items() if weight.ndim == 4}
    start = Start(parent.id, {gene.id: gene.id for gene in parent.genome.genes}, success.cumulative_steps)
    heir = replace(parent, id="a-000009", seed=9, schedule=Schedule(1), start=start)
    assert heir.training.optimiser == "muon"
    TrialRunner(Run(run), torch.device("cpu")).train_and_store(heir, 0, None)
    after = read_weights(Run(run).network(heir.id))
    for name, weight in before.items():
        np.testing.assert_allclose(after[name], weight, atol=0 if name.startswith("whiten") else 1e-3)
