"""oneDNN's linear layers give what torch's own do."""

import copy

import pytest
import torch
from torch import nn

from vlnse.runtimes import onednn
from vlnse.training.pooled_gradients import pooled_gradients

# Too few rows for oneDNN; some, pooled; many, added at once, and not a round number; a grid.
SHAPES = [(3, 96), (101, 96), (777, 96), (5, 37, 96)]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 200), nn.ReLU(inplace=True), nn.Linear(200, 96, bias=False))


def uses_onednn(work):
    with torch.profiler.profile() as profile:
        work()
    return any("mkldnn" in event.name for event in profile.events())


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients(model, shape):
    plain, inputs = copy.deepcopy(model), torch.randn(shape)
    plain(plain(inputs)).square().mean().backward()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)

    def work():
        with pooled_gradients(model):
            model(model(inputs)).square().mean().backward()

    assert uses_onednn(work) == (shape != SHAPES[0] and torch.backends.mkldnn.is_available())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_twin_follows_its_models_weights_and_leaves_the_model_alone(model, shape):
    twin, inputs = onednn.for_inference(model), torch.randn(shape)
    with torch.no_grad():
        model[0].weight += 0.1
        torch.testing.assert_close(twin(inputs), model(inputs))
        assert not uses_onednn(lambda: model(inputs))
