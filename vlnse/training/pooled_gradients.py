"""Linear layers' and embeddings' gradients, added straight into place, once for a whole rollout.

Autograd would write a matrix the size of the weights at every use, and add it to the others. For the
few rows of a step, that memory traffic costs more than the arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.runtimes import onednn

Layer = nn.Linear | nn.Embedding
Use = tuple[Tensor, Tensor]  # a layer's input rows, and the gradients of its output rows


@contextmanager
def pooled_gradients(model: nn.Module) -> Iterator[None]:
    """Run both passes inside. On leaving, the gradients are added to the weights' existing ones."""
    layers = [module for module in model.modules() if isinstance(module, Layer) and _is_plain(module)]
    uses: dict[Layer, list[Use]] = defaultdict(list)

    def keep(layer: Layer, rows: Tensor, slopes: Tensor) -> None:
        if len(rows) >= 2 * max(layer.weight.shape):  # so many rows cost more to join than the weights to add
            _add_gradients(layer, rows, slopes)
        else:
            uses[layer].append((rows, slopes))

    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer, partial(keep, layer))
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
    while uses:
        layer, pairs = uses.popitem()
        _add_gradients(layer, *(pairs[0] if len(pairs) == 1 else map(torch.cat, zip(*pairs, strict=True))))


def _forward(layer: Layer, keep: Callable[[Tensor, Tensor], None], inputs: Tensor) -> Tensor:
    result: Tensor
    if isinstance(layer, nn.Linear):
        rows = inputs if inputs.ndim == 2 else inputs.reshape(-1, layer.in_features)
        result = _Linear.apply(rows, layer.weight, layer.bias, keep)  # type: ignore[no-untyped-call]
        return result if inputs.ndim == 2 else result.view(*inputs.shape[:-1], layer.out_features)
    result = functional.embedding(inputs, layer.weight.detach())
    if torch.is_grad_enabled():
        result.requires_grad_().register_hook(
            lambda slopes: keep(inputs.flatten(), slopes.reshape(-1, layer.embedding_dim))
        )
    return result


class _Linear(torch.autograd.Function):
    """It hands `keep` what the weights' gradients are made from, and gives them none itself."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, keep: Any) -> Tensor:
        context.keep, context.on_onednn = keep, onednn.is_worthwhile(rows, weight)
        if not context.on_onednn:
            context.save_for_backward(rows, weight)
            return functional.linear(rows, weight, bias)
        context.save_for_backward(padded := onednn.padded(rows), weight)
        # Shrunk, not sliced: autograd forbids changing in place a view that was made here.
        return onednn.product(padded, weight, bias).resize_(len(rows), len(weight))

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, None, None, None]:
        (rows, weight), earlier = context.saved_tensors, None
        padded = onednn.padded(slopes) if context.on_onednn else slopes
        context.keep(rows.detach(), padded)
        if context.needs_input_grad[0]:
            earlier = (
                onednn.product(padded, weight.T)[: len(slopes)] if context.on_onednn else slopes @ weight
            )
        return earlier, None, None, None


def _add_gradients(layer: Layer, rows: Tensor, slopes: Tensor) -> None:
    assert layer.weight.grad is not None
    if isinstance(layer, nn.Embedding):
        layer.weight.grad.index_add_(0, rows, slopes)
        return
    if onednn.is_worthwhile(rows, layer.weight):
        layer.weight.grad += onednn.product(onednn.padded(slopes).T, onednn.padded(rows).T)
    else:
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
