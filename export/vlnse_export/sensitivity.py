"""Which linear layers of an int8 member stay in fp32: none, unless its scores would be too far off."""

from collections.abc import Sequence
from typing import NamedTuple

from vlnse_export.layer_inputs import LayerInputs
from vlnse_export.quantisation import score_variance
from vlnse_export.rewriting import NARROWEST

# Errors are estimates of a score's root mean square. The largest real ones are up to three times as large.
USUAL_ERROR = 0.025
MOST_IN_FP32 = 0.2  # of the multiply-adds, to reach that
MOST_ERROR = 0.1 / 3  # an estimate above this is lowered at any cost


class Spared(NamedTuple):
    layers: list[set[bytes]]  # for each graph
    share: float  # of the multiply-adds


def spare_layers(graphs: Sequence[LayerInputs]) -> Spared:
    """Those that add the most error for their cost go first."""
    found = [
        (score_variance(*samples), len(samples.rows) * samples.weight.size, graph, key)
        for graph, layers in enumerate(graphs)
        for key, samples in layers.items()
        if min(samples.weight.shape) >= NARROWEST and len(samples.rows)
    ]
    left, total = sum(each[0] for each in found), sum(each[1] for each in found)
    spared, share = [set[bytes]() for _ in graphs], 0.0
    for variance, cost, graph, key in sorted(found, key=lambda each: -each[0] / each[1]):
        if left <= (USUAL_ERROR if share + cost / total <= MOST_IN_FP32 else MOST_ERROR) ** 2:
            break
        spared[graph].add(key)
        left, share = left - variance, share + cost / total
    return Spared(spared, share)
