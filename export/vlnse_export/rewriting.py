"""Editing an exported graph: finding its linear layers, and putting other nodes in their place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vlnse.base.arrays import Floats

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
# A narrower layer reads angles or gives a score, where rounding would cost much and save nothing.
NARROWEST = 16
_GEMM = {"alpha": 1, "beta": 1, "transA": 0}  # its defaults
_SMALL = 1024  # numbers in a constant


class Linear(NamedTuple):
    rows: str  # (..., inputs)
    weight: Floats  # (outputs, inputs)
    bias: str | None
    output: str
    flat: bool  # whether the rows are known to have two axes


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Rewriter:
    def __init__(self, model: onnx.ModelProto):
        self.graph = model.graph
        self.nodes: list[onnx.NodeProto] = []  # the new graph's
        self.makers = {name: node for node in self.graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in self.graph.initializer}
        self.linears = {each.output: each for each in map(self._as_linear, self.graph.node) if each}
        ends = (name.rpartition("/")[2] for name in (*self.makers, *self._stored))  # of an earlier rewriting
        self._numbers = count(max((int(each) + 1 for each in ends if each.isdecimal()), default=0))
        self._added: dict[object, str] = {}  # so that equal nodes and small constants are added once

    def made_by(self, operator: str, name: str) -> onnx.NodeProto | None:
        node = self.makers.get(name)
        return node if node and node.op_type == operator else None

    def value_of(self, name: str) -> np.ndarray | None:
        """If it is a constant. Exporters name equal weights once, and transpose shared ones in the graph."""
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self.makers.get(name, onnx.NodeProto())
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t)
        if node.op_type in ("Identity", "Transpose") and (value := self.value_of(node.input[0])) is not None:
            return value if node.op_type == "Identity" else value.transpose(attributes_of(node).get("perm"))
        return None

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        # Where ONNX Runtime makes weights unsigned, it fails if two layers share an int8 constant.
        is_shared = array.size <= _SMALL and array.dtype != np.int8
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else object()
        if key not in self._added:
            self._added[key] = self._new_name("constant")
            self.graph.initializer.append(numpy_helper.from_array(array, self._added[key]))
        return self._added[key]

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        key = operator, inputs, output, repr(attributes)
        if key not in self._added:
            self._added[key] = output or self._new_name(operator)
            self.nodes.append(helper.make_node(operator, inputs, [self._added[key]], **attributes))
        return self._added[key]

    def scan(self, batches: Sequence[str], body: Callable[..., list[str]]) -> list[str]:
        """Stacks what the nodes that `body` adds give for each row of the batches."""
        outer, self.nodes, self._added = (self.nodes, self._added), [], dict(self._added)
        rows = [self._new_name("row") for _ in batches]
        results = body(*rows)
        given, made = (list(map(helper.make_empty_tensor_value_info, names)) for names in (rows, results))
        inner = helper.make_graph(_needed(self.nodes, set(results)), "body", given, made)
        self.nodes, self._added = outer
        stacked = [self._new_name("Scan") for _ in results]
        self.nodes.append(helper.make_node("Scan", batches, stacked, body=inner, num_scan_inputs=len(rows)))
        return stacked

    def finish(self, layer: Linear, product: str) -> None:
        """The layer's output is `product` and its bias."""
        inputs = [product, layer.bias] if layer.bias else [product]
        self.add("Add" if layer.bias else "Identity", *inputs, output=layer.output)

    def rewrite(self, linear: Callable[[Linear], None], other: Callable[[onnx.NodeProto], None]) -> None:
        """Each adds the nodes that take the place of what it is given. What is then unused is dropped."""
        for node in self.graph.node:
            if layer := self.linears.get(node.output[0]):
                linear(layer)
            else:
                other(node)
        needed = _needed(self.nodes, used := {output.name for output in self.graph.output})
        del self.graph.node[:]
        self.graph.node.extend(needed)
        for place in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[place].name not in used:
                del self.graph.initializer[place]

    def _new_name(self, kind: str) -> str:
        return f"{kind}/{next(self._numbers)}"

    def _as_linear(self, node: onnx.NodeProto) -> Linear | None:
        """nn.Linear is exported as a Gemm on rows (N, D). On (B, 36, D), or with no bias, it is a MatMul."""
        settings = attributes_of(node) if node.op_type == "Gemm" else {}
        transposed = settings.pop("transB", 0)
        if node.op_type not in ("Gemm", "MatMul") or _GEMM | settings != _GEMM:
            return None
        weight = self.value_of(node.input[1])
        if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or min(weight.shape) < NARROWEST:
            return None
        rows, _, bias, *_ = *node.input, None
        return Linear(rows, weight if transposed else weight.T, bias, node.output[0], node.op_type == "Gemm")


def _needed(nodes: Sequence[onnx.NodeProto], used: set[str]) -> list[onnx.NodeProto]:
    """The nodes that lead to `used`, to which it adds all that they read."""
    needed = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            used.update(names_read([node]))
            needed.append(node)
    return needed[::-1]


def names_read(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """Their subgraphs count too."""
    for node in nodes:
        yield from node.input
        for each in node.attribute:
            yield from names_read(each.g.node)


def to_fp16(model: onnx.ModelProto) -> None:
    """Memory, state and all between the layers stay fp32."""
    graph = Rewriter(model)

    def linear(layer: Linear) -> None:
        rows = graph.add("Cast", layer.rows, to=TensorProto.FLOAT16)
        product = graph.add("MatMul", rows, graph.constant(layer.weight.T.astype(np.float16)))
        graph.finish(layer, graph.add("Cast", product, to=TensorProto.FLOAT))

    graph.rewrite(linear, graph.nodes.append)
