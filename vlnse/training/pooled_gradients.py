"""Linear layers' and embeddings' gradients, added straight into place, once for a whole rollout.

Autograd would write a matrix the size of the weights at every use, and add it to the others. For the
few rows of a step, that memory traffic costs more than the arithmetic.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = nn.Linear | nn.Embedding


@contextmanager
def pooled_gradients(model: nn.Module) -> Iterator[None]:
    """Run both passes inside. On leaving, the gradients are added to the weights' existing ones."""
    layers = [module for module in model.modules() if isinstance(module, Layer) and _is_plain(module)]
    uses: dict[Layer, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # inputs, and outputs' gradients

    def forward(layer: Layer, inputs: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            bias = None if layer.bias is None else layer.bias.detach()
            result = functional.linear(inputs, layer.weight.detach(), bias)
        else:
            result = functional.embedding(inputs, layer.weight.detach())
        if torch.is_grad_enabled():
            rows = inputs.detach().flatten(0, result.ndim - 2)
            result.requires_grad_().register_hook(
                lambda slope: uses[layer].append((rows, slope.flatten(0, -2)))
            )
        return result

    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
    while uses:
        layer, pairs = uses.popitem()
        rows, slopes = pairs[0] if len(pairs) == 1 else map(torch.cat, zip(*pairs, strict=True))
        assert layer.weight.grad is not None
        if isinstance(layer, nn.Embedding):
            layer.weight.grad.index_add_(0, rows, slopes)
            continue
        layer.weight.grad.addmm_(slopes.T, rows)
        if layer.bias is not None and layer.bias.grad is not None:
            layer.bias.grad += slopes.sum(0)


def _is_plain(layer: Layer) -> bool:
    """Subclasses, frozen weights and embeddings with options are left to autograd."""
    if not all(weight.requires_grad for weight in layer.parameters()):
        return False
    if type(layer) is nn.Embedding:
        return layer.padding_idx is None and layer.max_norm is None and not layer.scale_grad_by_freq
    return type(layer) is nn.Linear
