"""Sums that give the same bits however their batch is padded.

Padding changes the order of a vectorised sum, and so its last bit. In fp32 that is harmless, but the next
layer's rounding to int8 would magnify it, and one robot's input would then move another's scores.

These forms hold wherever the padding lies. attention.py has a cheaper one for our own attention block.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from vlnse_export.rewriting import MICROSOFT, Rewriter, attributes_of

# ONNX Runtime's matrix product adds its terms in order, so zeros among them change nothing. Only its
# shortcuts for a single row or column do not, and it takes those only if its factor is exactly 1.
_NEARLY_ONE = float(np.nextafter(np.float32(1), np.float32(2)))


def add_invariant(graph: Rewriter, node: onnx.NodeProto) -> None:
    """Adds `node`, or nodes that compute the same in a way that padding cannot change."""
    inputs, output, settings = node.input, node.output[0], attributes_of(node)
    if node.op_type == "Softmax":
        axis = graph.constant([settings.get("axis", -1)])
        weights = graph.add("Exp", graph.add("Sub", inputs[0], graph.add("ReduceMax", inputs[0], axis)))
        graph.add("Div", weights, _in_float64(graph, "ReduceSum", weights, axis), output=output)
    elif node.op_type in ("ReduceSum", "ReduceMean"):
        _in_float64(graph, node.op_type, *inputs, output=output, **settings)
    elif node.op_type == "MatMul":
        add_ordered_product(graph, *inputs, output=output)
    else:
        graph.nodes.append(node)


def add_ordered_product(graph: Rewriter, *inputs: str, factor: float = 1, **settings: Any) -> str:
    alpha = _NEARLY_ONE if factor == 1 else factor
    return graph.add("FusedMatMul", *inputs, alpha=alpha, domain=MICROSOFT, **settings)


def _in_float64(
    graph: Rewriter, operator: str, values: str, *axes: str, output: str | None = None, **settings: object
) -> str:
    """The order of the sum then decides only bits that float32 drops."""
    total = graph.add(operator, graph.add("Cast", values, to=TensorProto.DOUBLE), *axes, **settings)  # type: ignore[arg-type]
    return graph.add("CastLike", total, values, output=output)
