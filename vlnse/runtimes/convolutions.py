"""A graph's large fp32 linear layers, as 1 x 1 convolutions.

On x86, ONNX Runtime's matrix product waits for each panel of weights and then computes on it. Its
convolution reads weights more evenly, so memory and arithmetic overlap, which matters with few rows. A bundle
stores plain products, as every other device wants them, and this rewrites a graph as it is loaded.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LEAST_WEIGHTS = 200_000  # a smaller layer stays in the cache, and changing its rows' layout would not pay
_ANY = np.iinfo(np.int64).max


def with_convolutions(path: Path) -> bytes | None:
    """The model, whose matrices stay in their own file. None if it has no such layer."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    uses = Counter(name for node in graph.node for name in node.input)
    layers = {node.output[0]: node for node in graph.node if _is_large_linear(node, stored)}
    uses.subtract(node.input[1] for node in layers.values())
    layers = {name: node for name, node in layers.items() if not uses[node.input[1]]}
    if not layers:
        return None
    nodes = []
    for node in graph.node:
        nodes += (
            _as_convolution(node, graph, *stored[node.input[1]].dims) if node.output[0] in layers else [node]
        )
    for name in {node.input[1] for node in layers.values()}:
        stored[name].dims.extend([1, 1])
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _is_large_linear(node: onnx.NodeProto, stored: dict[str, TensorProto]) -> bool:
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type != "Gemm" or len(node.input) != 3 or (weight := stored.get(node.input[1])) is None:
        return False
    bias = stored.get(node.input[2])
    return (
        {"alpha": 1, "beta": 1, "transA": 0} | settings == {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
        and weight.data_type == TensorProto.FLOAT
        and weight.dims[0] * weight.dims[1] >= LEAST_WEIGHTS
        and not any(size % 16 for size in weight.dims)  # the kernel takes channels in blocks
        and bias is not None
        and bias.dims == weight.dims[:1]
    )


def _as_convolution(
    gemm: onnx.NodeProto, graph: onnx.GraphProto, outputs: int, inputs: int
) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def constant(*sizes: int) -> str:
        name = f"sizes/{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), name))
        return name

    def add(operator: str, *given: str, **settings: object) -> str:
        nodes.append(helper.make_node(operator, given, [f"{gemm.output[0]}/{len(nodes)}"], **settings))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    rows, weight, bias = gemm.input
    # N rows are one picture, N pixels wide. No rows are no pictures, as a convolution refuses a width of 0.
    shape = add(
        "Min", add("Max", add("Shape", rows, end=1), constant(0, 1, 1, inputs)), constant(1, 1, _ANY, inputs)
    )
    picture = add("Transpose", add("Reshape", rows, shape, allowzero=1), perm=[0, 3, 1, 2])
    result = add("Transpose", add("Conv", picture, weight, bias), perm=[0, 2, 3, 1])
    return [*nodes, helper.make_node("Reshape", [result, constant(-1, outputs)], gemm.output)]
