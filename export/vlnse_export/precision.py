"""Rewrites a graph's linear layers in int8 or fp16. Memory, state and all between the layers stay fp32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vlnse.base.arrays import Floats
from vlnse.models.policy import ANGLE_REPEATS, ANGLE_WIDTH

INTEGER_PRODUCT = "MatMulIntegerToFloat"
# Without VNNI, x86 adds neighbouring products in 16 bits: 255 * 128 fits, and anything more may saturate.
PAIR_LIMIT = 128
# Padding changes the order of their sums, and so a last bit, which the next layer's rounding to int8 would
# magnify. In float64 it vanishes. Products of several rows need no help: they add their terms in order.
_SUMS = {"MatMul", "Gemm", "Softmax", "ReduceMean"}
_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}  # its defaults
# A narrower layer reads angles or gives a score, where rounding would cost much and save nothing.
_NARROWEST = 16


def to_int8(model: onnx.ModelProto) -> None:
    """Each row of activations has its own scale, so that no episode's input changes another's."""
    graph, several_rows = _Rewriter(model), _with_varying_rows(model)
    with_angles = _joined_with_angles(model.graph)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    step, middle = graph.constant(np.float32(1 / 127)), graph.constant(np.uint8(128))
    columns, tiny = graph.constant(np.array([1])), graph.constant(np.float32(1e-30))
    quantised: dict[str, tuple[str, str]] = {}  # queries, keys and values share one

    def linear(rows: str, weight: Floats, bias: str, output: str) -> None:
        if parts := with_angles.get(rows):
            # An angle's rounding error would repeat with it, and outweigh all others. Folded, it is cheap.
            (rows, angles), (weight, repeated) = parts, np.hsplit(weight, [-ANGLE_WIDTH])
            folded = graph.constant(repeated.reshape(len(weight), ANGLE_REPEATS, -1).sum(1).T)
            graph.in_float64(helper.make_node("Gemm", [angles, folded, bias], [f"{output}/angles"]))
            bias = f"{output}/angles"
        if rows not in quantised:
            peak = graph.add("Max", graph.add("ReduceMax", graph.add("Abs", rows), columns), tiny)
            quantised[rows] = graph.add("QuantizeLinear", graph.add("Div", rows, peak), step, middle), peak
        (levels, peak), (integers, scales) = quantised[rows], map(graph.constant, integer_weights(weight))
        product = graph.add(INTEGER_PRODUCT, levels, integers, step, scales, middle, domain="com.microsoft")
        graph.add("Add", graph.add("Mul", product, peak), bias, output=output)

    def other(node: onnx.NodeProto) -> None:
        if node.op_type in _SUMS and not (node.op_type == "MatMul" and node.input[0] in several_rows):
            graph.in_float64(node)
        else:
            graph.nodes.append(node)

    graph.rewrite(linear, other)


def _joined_with_angles(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    """The results of `with_angles`, and the values (N, D) and angles (N, 4) that each was made from."""
    makers = {name: node for node in graph.node for name in node.output}

    def repeats(name: str) -> list[int] | None:
        tile = makers.get(name)
        count = makers.get(tile.input[1]) if tile and tile.op_type == "Tile" else None
        return (
            numpy_helper.to_array(count.attribute[0].t).tolist()
            if count and count.op_type == "Constant"
            else None
        )

    return {
        node.output[0]: (node.input[0], makers[node.input[1]].input[0])
        for node in graph.node
        if node.op_type == "Concat" and len(node.input) == 2 and repeats(node.input[1]) == [1, ANGLE_REPEATS]
    }


def _with_varying_rows(model: onnx.ModelProto) -> set[str]:
    """Batches of matrices with a row for each token or view. There are always at least two of those."""
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {value.name: value.type.tensor_type.shape.dim for value in values}
    return {name for name, shape in shapes.items() if len(shape) > 2 and not shape[-2].HasField("dim_value")}


def integer_weights(weight: Floats) -> tuple[np.ndarray, Floats]:
    """(outputs, inputs) to int8 (inputs, outputs), and each output's scale."""
    peaks = np.abs(weight).max(1)
    neighbours = np.abs(weight[:, 1:] + weight[:, :-1]).max(1, initial=0)
    # Rounding may add 1 to a pair.
    scales = np.maximum(np.maximum(peaks, neighbours) / (PAIR_LIMIT - 1), 1e-30)
    return np.ascontiguousarray(np.rint(weight / scales[:, None]).astype(np.int8).T), scales


def to_fp16(model: onnx.ModelProto) -> None:
    graph = _Rewriter(model)

    def linear(rows: str, weight: Floats, bias: str, output: str) -> None:
        halves = graph.add("Cast", rows, to=TensorProto.FLOAT16), graph.constant(weight.astype(np.float16))
        product = graph.add("Cast", graph.add("Gemm", *halves, transB=1), to=TensorProto.FLOAT)
        graph.add("Add", product, bias, output=output)

    graph.rewrite(linear, graph.nodes.append)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class _Rewriter:
    def __init__(self, model: onnx.ModelProto):
        self.graph = model.graph
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, value: Any) -> str:
        name = f"constant/{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def in_float64(self, node: onnx.NodeProto) -> None:
        values = 1 if node.op_type.startswith("Reduce") else len(node.input)  # the rest are axes
        doubles = [self.add("Cast", name, to=TensorProto.DOUBLE) for name in node.input[:values]]
        result = self.add(node.op_type, *doubles, *node.input[values:], **_attributes(node))
        self.add("Cast", result, to=TensorProto.FLOAT, output=node.output[0])

    def rewrite(
        self, linear: Callable[[str, Floats, str, str], None], other: Callable[[onnx.NodeProto], None]
    ) -> None:
        """`linear` gets the rows, weight, bias and output of each nn.Linear, and `other` all other nodes."""
        weights = {weight.name: weight for weight in self.graph.initializer}
        for node in self.graph.node:
            is_linear = node.op_type == "Gemm" and _GEMM | _attributes(node) == _GEMM | {"transB": 1}
            if (
                is_linear
                and len(node.input) == 3
                and node.input[1] in weights
                and min(weights[node.input[1]].dims) >= _NARROWEST
            ):
                rows, weight, bias = node.input
                linear(rows, numpy_helper.to_array(weights[weight]), bias, node.output[0])
            else:
                other(node)
        used, needed = {output.name for output in self.graph.output}, []
        for node in reversed(self.nodes):
            if used.intersection(node.output):
                used.update(node.input)
                needed.append(node)
        del self.graph.node[:]
        self.graph.node.extend(reversed(needed))
        for place in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[place].name not in used:
                del self.graph.initializer[place]
