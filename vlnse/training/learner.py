"""A policy, its critic and their optimiser: one iteration at a time."""

from contextlib import nullcontext

import torch
from torch import Tensor

from vlnse.base.distributed import Group
from vlnse.models.policy import Policy
from vlnse.training.config import TrainConfig
from vlnse.training.losses import losses, make_critic
from vlnse.training.optimizer import Optimizer, clip_gradients, part_of
from vlnse.training.pooled_gradients import pooled_gradients
from vlnse.training.rollout import RolloutBatch, roll_out
from vlnse.training.teacher import Teacher
from vlnse.world.features import ViewFeatures


class Learner:
    def __init__(
        self,
        config: TrainConfig,
        policy: Policy,
        device: torch.device,
        group: Group,
        teacher: Teacher | None = None,
    ):
        self.config, self.device, self.group, self.teacher = config, device, group, teacher
        self.policy, self.critic = policy.to(device), make_critic(policy.config.hidden).to(device)
        for name, weight in policy.named_parameters():
            if config.freezes(name):
                weight.requires_grad_(False)
        self.weights = [
            each for each in (*policy.parameters(), *self.critic.parameters()) if each.requires_grad
        ]
        self.optimizer = Optimizer(config.optimizer, self.weights, [policy], config.weight_decay)
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = config.precision == "bf16" or (config.precision == "auto" and has_bf16)

    def find_gradients(self, batch: RolloutBatch, features: ViewFeatures) -> dict[str, float]:
        """Leaves the processes' mean gradients on the weights, and returns this one's losses."""
        self.policy.train()
        self.optimizer.zero_gradients()
        # Pooling hides the weights from autocast, which would then convert them anew at every step.
        with nullcontext() if self.bf16 else pooled_gradients(self.policy):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                rollout = roll_out(self.policy, batch, features)
            taught = self.teacher.probabilities(batch, rollout) if self.teacher else None
            terms = losses(self.config, self.critic, batch, rollout, taught)
            torch.stack([*terms.values()]).sum().backward()
        self.group.average(self.optimizer.gradients)
        return {name: term.item() for name, term in terms.items()}

    def update(self, rate: float) -> float:
        """Clip the policy's gradient and take a step. Returns that gradient's norm."""
        norm = clip_gradients(self.policy.clipped_together(), self.config.gradient_norm)
        self.optimizer.step(rate)
        return norm

    def learn(self, batch: RolloutBatch, features: ViewFeatures, rate: float) -> dict[str, float]:
        return self.find_gradients(batch, features) | {"gradient_norm": self.update(rate)}

    def tensors(self) -> dict[str, Tensor]:
        """All that `restore` needs."""
        return {
            **self.policy.state_dict(prefix="policy/"),
            **self.critic.state_dict(prefix="critic/"),
            **self.optimizer.tensors(),
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.policy.load_state_dict(part_of(tensors, "policy/"))
        self.critic.load_state_dict(part_of(tensors, "critic/"))
        self.optimizer.restore(tensors)
