"""The arithmetic of one int8 layer.

In a trained BERT a few channels are tens of times larger than the rest, and would take up the whole range.
So a layer's input is first changed in two ways, which its weights undo exactly:

1. Each channel is scaled, so that the input and the weights share its size (as in SmoothQuant).
2. Each block of channels is rotated by a Hadamard matrix, which spreads what still stands out (as in QuaRot).

The weights are then rounded so that their errors cancel on the usual inputs (as in GPTQ).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import hadamard

from vlnse.base.arrays import Floats

LEVELS = 127  # on each side of zero
BLOCK = 32  # channels. Larger blocks cost more, and gain next to nothing
_MOST_SAMPLES = 200
_DAMPING = 0.3  # how much unseen inputs count in rounding, beside the samples


def channel_factors(weights: Sequence[Floats], samples: Floats) -> Floats:
    """(inputs,), for rows like `samples` (N, inputs), which all these weights (outputs, inputs) read."""
    # Fourth powers, so that a channel counts as large even if it is so on only a few rows.
    of_rows = np.sqrt(np.square(np.square(samples)).sum(0) / max(len(samples), 1))
    of_weights = np.mean([np.square(weight).mean(0) for weight in weights], 0)
    # A channel that was quiet on a few made-up episodes may not be on real ones.
    of_rows, of_weights = (
        np.maximum(each, max(np.median(each) / 4, 1e-12)) for each in (of_rows, of_weights)
    )
    # Without random signs, the rotation would gather a block of positive features in its first channel.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(of_rows))
    factors: Floats = signs * (of_weights / of_rows) ** 0.25
    return factors


def rotation(width: int) -> Floats:
    block = math.gcd(width, BLOCK)
    return np.asarray(hadamard(block) / math.sqrt(block), np.float32)


def integer_weights(
    weight: Floats, factors: Floats | None, samples: Floats, rotated: bool = True
) -> tuple[np.ndarray, Floats]:
    """(outputs, inputs) to int8 (inputs, outputs), and each output's scale.

    They are for rows that are scaled by `factors` and perhaps `rotated`, or else for rows as they come.
    """
    usual = samples[:: 1 + len(samples) // _MOST_SAMPLES]
    if factors is not None:
        weight, usual = weight / factors, usual * factors
        if rotated:
            weight, usual = _rotated(weight), _rotated(usual)
    scales = np.maximum(np.abs(weight).max(1) / LEVELS, 1e-30)
    usual = usual / np.maximum(np.linalg.norm(usual, axis=1, keepdims=True), 1e-30)
    return _rounded((weight / scales[:, None]).T, usual), scales


def score_variance(weight: Floats, samples: Floats, slopes: Floats) -> float:
    """What this layer in int8 would add, to first order. `slopes` are a score's, for each of `samples`."""
    factors = channel_factors([weight], samples)
    steps = np.abs(_rotated(samples * factors)).max(1) / LEVELS
    of_rows = np.square(slopes / factors).sum(1) @ (np.square(steps) / 12)
    return float(of_rows) * 4 / 3  # rounding the weights adds about a third


def _rotated(rows: Floats) -> Floats:
    matrix = rotation(rows.shape[1])
    return (rows.reshape(-1, len(matrix)) @ matrix).reshape(rows.shape)


def _rounded(exact: Floats, usual: Floats) -> np.ndarray:
    """Block by block. Each takes its least-squares share of undoing the error so far on the `usual` rows."""
    integers, (count, width) = np.empty(exact.shape, np.int8), usual.shape
    error = np.zeros((count, exact.shape[1]), np.float32)
    remaining = usual @ usual.T + np.eye(count, dtype=np.float32) * (_DAMPING * count / width)
    for first in range(0, width, BLOCK):
        block = slice(first, first + BLOCK)
        shift = np.linalg.solve(remaining, usual[:, block]).T @ error
        integers[block] = np.rint(exact[block] - shift).clip(-LEVELS, LEVELS)
        error += usual[:, block] @ (integers[block] - exact[block])
        remaining -= usual[:, block] @ usual[:, block].T
    return integers
