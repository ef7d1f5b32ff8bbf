"""The optimisers that a run may choose, behind one interface."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

OptimizerName = Literal["adamw", "muon", "rmsprop"]

# Muon's published constants (Jordan et al. 2024).
_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_ADAMS_STEP = 0.2  # its usual root mean square. Muon's is scaled to it, so that both take one rate


class Optimizer:
    """With "muon", the matrices of `hidden` take Muon's steps, and all other weights take AdamW's."""

    def __init__(
        self, name: OptimizerName, weights: Sequence[Tensor], hidden: Iterable[nn.Module], weight_decay: float
    ):
        self.weight_decay = weight_decay
        # Allocated once, which also gives all processes the same ones to average.
        self.gradients = [torch.zeros_like(weight) for weight in weights]
        for weight, gradient in zip(weights, self.gradients, strict=True):
            weight.grad = gradient
        matrices = {each for module in hidden for each in _matrices(module)} if name == "muon" else set()
        self._by_shape: dict[str, list[Tensor]] = defaultdict(list)
        for weight in filter(matrices.__contains__, weights):
            self._by_shape["x".join(map(str, weight.shape))].append(weight)
        self._momenta = {shape: torch.zeros_like(_stacked(own)) for shape, own in self._by_shape.items()}
        others = [weight for weight in weights if weight not in matrices]
        self._stock = (
            torch.optim.RMSprop(others, weight_decay=weight_decay, foreach=True)
            if name == "rmsprop"
            else torch.optim.AdamW(others, weight_decay=weight_decay, fused=True)
        )

    def zero_gradients(self) -> None:
        torch._foreach_zero_(self.gradients)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._stock.param_groups[0]["lr"] = rate
        self._stock.step()
        for shape, matrices in self._by_shape.items():
            gradients = _stacked(matrix.grad for matrix in matrices)
            momenta = self._momenta[shape].lerp_(gradients, 1 - _MOMENTUM)
            steps = _orthogonalised(gradients.lerp_(momenta, _MOMENTUM))  # Nesterov's look ahead
            size = rate * _ADAMS_STEP * max(steps.shape[1:]) ** 0.5
            for matrix, step in zip(matrices, steps, strict=True):
                matrix.mul_(1 - rate * self.weight_decay).sub_(step, alpha=size)

    def tensors(self) -> dict[str, Tensor]:
        """All that `restore` needs."""
        moments = self._stock.state_dict()["state"]
        return {
            f"optimizer/{index}/{name}": value
            for index, own in moments.items()
            for name, value in own.items()
        } | {f"muon/{shape}": momenta for shape, momenta in self._momenta.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        count = len(self._stock.param_groups[0]["params"])
        moments = {index: part_of(tensors, f"optimizer/{index}/") for index in range(count)}
        self._stock.load_state_dict(self._stock.state_dict() | {"state": moments})
        for shape, momenta in self._momenta.items():
            momenta.copy_(tensors[f"muon/{shape}"])


def clip_gradients(parts: Iterable[Iterable[Tensor]], limit: float) -> float:
    """Each part's by itself. Returns the norm that all had together."""
    return math.hypot(*(nn.utils.clip_grad_norm_(part, limit, foreach=True).item() for part in parts))


def part_of(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _matrices(model: nn.Module) -> list[Tensor]:
    """Those that map one vector to another: not tables of embeddings, nor layers that give one score."""
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    return [weight for weight in weights if weight.ndim == 2 and min(weight.shape) > 1]


def _stacked(matrices: Iterable[Tensor | None]) -> Tensor:
    return torch.stack([matrix for matrix in matrices if matrix is not None])


def _orthogonalised(matrices: Tensor) -> Tensor:
    """(N, rows, columns), with every singular value brought near 1.

    torch's own Muon does this in bf16, which takes twenty times as long on a CPU that lacks it.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    result: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        result = result.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result
