"""A batch, padded to one of a few shapes: a CUDA graph replays only the shape that it recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlnse.world.observation import Packing, TextBatch

# The smallest buckets. On a GPU, less would be no quicker, and would only make more graphs.
VIEWS, PANORAMA, TOKENS, STEPS = 16, 48, 64, 16


def bucket(size: int, smallest: int = 1) -> int:
    return smallest if size <= smallest else 1 << (size - 1).bit_length()


def episodes(count: int) -> int:
    """1, 4, 16, 32, 64 and so on: a small batch's time goes on reading the weights, and not on its rows."""
    return next((size for size in (1, 4) if count <= size), bucket(count, 16))


def padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """With zeros at the end of its first axes."""
    result = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def padded_fields(batch: object, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    return {name: padded(getattr(batch, name), shape) for name, shape in shapes.items()}


def pad_text(text: TextBatch[np.ndarray]) -> TextBatch[np.ndarray]:
    packing = pad_packing(text.packing, TOKENS)
    return TextBatch(padded(text.tokens, packing.cells.shape), *packing)


def pad_packing(packing: Packing[np.ndarray], narrowest: int, fills: bool = False) -> Packing[np.ndarray]:
    """No real episode reads an added row or episode, so what those compute does not matter.

    If it `fills`, it gets a row for every slot, so that several packings do not multiply the shapes.
    Otherwise it gets that many or half as many.
    """
    count, width = packing.slots.shape
    shape = episodes(count), bucket(width, narrowest)
    slots, mask = padded(packing.slots, shape), padded(packing.mask, shape)
    slots[:, width:] = slots[:, :1]  # its own first row, as in `packing_of`
    episode, column = np.divmod(packing.cells, width)
    rows = slots.size if fills else bucket(len(episode), max(narrowest, slots.size // 2))
    return Packing(slots, mask, padded(episode * shape[1] + column, [rows]))
