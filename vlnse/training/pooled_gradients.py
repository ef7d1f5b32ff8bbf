"""Linear layers' weight gradients, in one product for a whole rollout.

Autograd would write a matrix the size of the weights at every step, and add it to the others. For the
few rows of a step, that memory traffic costs more than the arithmetic.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def pooled_gradients(model: nn.Module) -> Iterator[None]:
    """Run both passes inside. On leaving, the gradients are added to the weights' existing ones."""
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    uses: dict[nn.Linear, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # inputs, and outputs' gradients

    def forward(linear: nn.Linear, rows: Tensor) -> Tensor:
        bias = None if linear.bias is None else linear.bias.detach()
        result = functional.linear(rows, linear.weight.detach(), bias)
        if torch.is_grad_enabled():
            inputs = rows.detach().flatten(0, -2)
            result.requires_grad_().register_hook(
                lambda slope: uses[linear].append((inputs, slope.flatten(0, -2)))
            )
        return result

    for linear in linears:
        vars(linear)["forward"] = partial(forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del vars(linear)["forward"]
    while uses:
        linear, pairs = uses.popitem()
        inputs, slopes = pairs[0] if len(pairs) == 1 else map(torch.cat, zip(*pairs, strict=True))
        assert linear.weight.grad is not None
        linear.weight.grad.addmm_(slopes.T, inputs)
        if linear.bias is not None and linear.bias.grad is not None:
            linear.bias.grad += slopes.sum(0)
