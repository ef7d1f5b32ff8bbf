import copy

import torch
from torch import nn

from tests.training.small_world import brief_trainer
from vlnse.training.optimizer import Optimizer


def test_muon_steps_as_torchs_own_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(
        nn.Embedding(9, 24), nn.Linear(24, 40), nn.Linear(40, 24), nn.Linear(24, 40), nn.Linear(40, 1)
    )
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = Optimizer("muon", list(ours.parameters()), [ours], weight_decay=0.5)
    matrices = [layer.weight for layer in theirs[1:4]]
    others = [weight for weight in theirs.parameters() if weight not in set(matrices)]
    stock = (
        torch.optim.Muon(matrices, 0.02, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.02, weight_decay=0.5),
    )
    for _ in range(4):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = own.grad.normal_().clone()
        optimizer.step(0.02)
        for each in stock:
            each.step()
    for first, own, other in zip(*(each.parameters() for each in (start, ours, theirs)), strict=True):
        share = 0.03 if other in set(matrices) else 1e-5  # torch's Muon works in bf16
        assert (own - other).norm() < share * (other - first).norm()


def test_muon_goes_on_from_its_saved_state(world, device):
    def learn(trainer, *iterations):
        for number in iterations:
            trainer.learner.learn(trainer.draw_batch(number), trainer.setup.features, 1e-2)
        return {name: tensor.to("cpu", copy=True) for name, tensor in trainer.learner.tensors().items()}

    whole, resumed = (
        brief_trainer(world, "optimizer=muon", "symmetry=true", "precision=fp32", device=device)
        for _ in range(2)
    )
    resumed.learner.restore(learn(whole, 1, 2))
    rounding = 0 if device == "cpu" else 1e-3  # a GPU adds in no fixed order
    torch.testing.assert_close(learn(resumed, 3), learn(whole, 3), rtol=rounding, atol=rounding)
