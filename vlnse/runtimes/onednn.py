"""Linear layers on oneDNN. On AMD's CPUs, torch's default matrix product runs at half their speed."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_LEAST_WORK = 1_500_000  # multiply-adds; below this, calling oneDNN costs more than it saves


def is_worthwhile(rows: Tensor, weight: Tensor) -> bool:
    return (
        len(rows) * weight.numel() >= _LEAST_WORK
        and rows.is_cpu
        and rows.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


def padded(rows: Tensor) -> Tensor:
    """With up to an eighth more rows, of zeros. oneDNN compiles a kernel for each number that it meets."""
    spare = -len(rows) % (1 << max(len(rows).bit_length() - 4, 0))
    return torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(N, I) and (O, I) to (N, O), without gradients."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if not is_worthwhile(rows, self.weight):
            return super().forward(inputs)
        return product(padded(rows), self.weight, self.bias)[: len(rows)].view(*inputs.shape[:-1], -1)


def for_inference(model: Model) -> Model:
    """A twin that shares the model's weights. The model itself can still be trained and exported."""
    twin = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
    for layer in twin.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _Linear
    return twin
