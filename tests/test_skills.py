import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TASK, TRAINING, examples_of
from scipy.special import softmax
from torch import nn
from torch.nn import functional

from ensemble.supermodel.merging import Tolerance
from ensemble.supermodel.network import build
from ensemble.supermodel.paper.grasp import connections, grasp_scores
from ensemble.supermodel.paper.masks import gradient_statistics, static_decisions
from ensemble.supermodel.paper.recipes import RECIPES, reset_known_skills
from ensemble.supermodel.paper.selection import Selection, SelectionTuner, ascend, smooth_max
from ensemble.supermodel.tracing import trace
from menndl.supermodel.training import SupermodelTraining


def fresh():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))


@pytest.fixture
def examples(digits):
    torch.manual_seed(0)
    return examples_of(digits["x_train"][:600], digits["y_train"][:600])


def member_trainer(examples, epochs, sparsity=0.0):
    training = SupermodelTraining(TASK, replace(TRAINING, batch_size=32), np.random.default_rng(0))
    return training.member_trainer(fresh, examples, epochs, sparsity)


@pytest.fixture
def model(examples):
    return next(member_trainer(examples, 5).acquire(RECIPES["seeds"], 1))


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_gives_the_second_model_its_images(name, examples):
    starts, seen = [], []

    def train(network, subset, steps, **options):
        starts.append(copy.deepcopy(network[1].weight))
        seen.append([])

        def loss(logits, targets, positions):
            seen[-1] += positions.tolist()
            return functional.cross_entropy(logits, targets)

        trainer.train(network, subset, steps, loss=loss, **options)

    trainer = member_trainer(examples, 5)
    first, _ = replace(trainer, train=train).acquire(RECIPES[name], 2)
    wrong = examples.logits(first).argmax(1) != examples.targets
    rate = wrong.mean()
    expected = {"errors": 1, "continued": 1, "reweighted": 4 * rate / (1 + 3 * rate)}.get(name, rate)
    assert wrong[seen[1]].mean() == pytest.approx(expected, abs=0.02)
    assert torch.equal(starts[1], first[1].weight) == (name in ("continued", "reweighted", "cyclic"))


def test_known_skills_are_reset_and_no_others(examples):
    earlier, model, new = fresh(), fresh(), fresh()
    model[1].weight.data[3] = 1.05 * earlier[1].weight[7]
    before = model[1].weight.clone()
    reset_known_skills(model, [earlier], new, Tolerance(0.1))
    assert (model[1].weight != before).any(1).nonzero().tolist() == [[3]]
    assert torch.equal(model[1].weight[3], new[1].weight[3])


def test_grasp_scores_agree_with_the_whole_hessian(examples):
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4, 10, bias=False))
    features, labels = network[:2](examples.read()).double(), torch.tensor(examples.targets)

    def loss(weight):
        return functional.cross_entropy(features @ weight.view(10, 4).T / 200, labels)

    weight = network[2].weight.detach().double().flatten()
    expected = -weight * (torch.autograd.functional.hessian(loss, weight) @ torch.func.grad(loss)(weight))
    scores = grasp_scores(network, examples)["2.weight"].flatten().double()
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize("sparsity", [0.3, 0.85])
def test_pruned_weights_stay_zero_through_training(sparsity, examples):
    for model in member_trainer(examples, 2, sparsity).acquire(RECIPES["cyclic"], 2):
        weights = torch.cat([weight.flatten() for weight in connections(model).values()])
        assert (weights == 0).float().mean() == pytest.approx(sparsity, abs=0.001)


def test_the_papers_mask_keeps_the_weights_that_every_image_of_the_class_wants_larger(model, examples):
    few = examples.only(np.flatnonzero(examples.targets == 0)[:3])
    weights, expected = list(connections(model).values()), True
    for image in few.read():
        gradients = torch.autograd.grad(model(image[None]).softmax(1)[0, 0], weights)
        expected &= torch.cat([each.flatten() for each in gradients]) > 0
    assert expected.any()
    assert torch.equal(next(gradient_statistics(model, few, 10, np.random.default_rng(0))).by_quorum(1), expected)


def test_static_selection_takes_the_likeliest_class_that_becomes_sure():
    logits, confidences = np.array([[3.0, 2, 1]] * 2), np.array([[0.1, 0.8, 0.9], [0.1, 0.2, 0.3]])
    assert static_decisions(logits, confidences, 0.7).tolist() == [1, 2]


def test_ascent_raises_the_smooth_maximum(model, examples):
    image = examples.read()[softmax(examples.logits(model), axis=1).max(1).argmin()]
    path = torch.tensor(ascend(model, image, 0.01, 4, alpha=1))
    assert (smooth_max(torch.cat([model(image[None]).softmax(1), path])).diff() > 0).all()


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_selection_leaves_the_model_and_the_sure_images_alone_in_any_order(kind, model, examples):
    model = build(trace(model, (1, 8, 8)), examples.read())
    before, some = copy.deepcopy(model.state_dict()), examples.only(slice(60))
    tuner = SelectionTuner(model, some, np.random.default_rng(0))
    selection = tuner.static(some, literal=True) if kind == "static" else tuner.dynamic(literal=True)
    logits, images = some.logits(model), some.read()
    revised = selection.revise(model, logits, lambda rows: images[rows])
    backwards = selection.revise(model, logits[::-1], lambda rows: images.flip(0)[rows])
    sure = softmax(logits, axis=1).max(1) > selection.alpha
    assert np.array_equal(revised, backwards[::-1])
    assert np.array_equal(revised[sure], logits[sure])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_papers_memory_copies_the_last_sure_class(model, examples):
    logits, images = np.array([[9.0] + [0] * 9, [0] * 9 + [0.1]]), examples.only(slice(2)).read()
    stuck = Selection(0.99, step_size=0.0, steps=1)
    decisions = [
        stuck.revise(model, logits, lambda rows: images[rows], remember).argmax(1) for remember in (False, True)
    ]
    assert np.array(decisions).tolist() == [[0, 9], [0, 0]]
