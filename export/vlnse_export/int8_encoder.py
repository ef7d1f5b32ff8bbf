"""A picture encoder in int8, by the members' scheme. Its graph takes one view, so no view moves another's.

A convolution is first written as a linear layer on each pixel's patch. ONNX Runtime's own int8 convolutions
need every layer's range in advance, and would clip a picture that is unlike those that gave the ranges.
"""

from functools import partial

import numpy as np
import onnx
from onnx import helper, shape_inference

from vlnse.pictures.spec import Pixels
from vlnse.runtimes.ort import CPU, onnxruntime
from vlnse_export.int8 import to_int8
from vlnse_export.layer_inputs import LayerInputs, Samples, key_of
from vlnse_export.quantisation import BLOCK
from vlnse_export.rewriting import Rewriter, attributes_of

_ROWS = 50  # that are kept of each view, for each layer


def encoder_to_int8(views: Pixels, model: onnx.ModelProto) -> None:
    """`views` (N, height, width, 3) show how large each channel usually is."""
    inferred = shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    shapes = {each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in inferred}
    graph = Rewriter(model)
    graph.linears = {}
    graph.rewrite(lambda _: None, partial(_add_without_convolution, graph, shapes))
    to_int8(_layer_inputs(model, views), set(), False, model, is_batched=False)


def _add_without_convolution(graph: Rewriter, shapes: dict[str, list[int]], node: onnx.NodeProto) -> None:
    settings, size = attributes_of(node), shapes.get(node.input[0], []) if node.input else []
    weight = graph.value_of(node.input[1]) if node.op_type == "Conv" else None
    is_plain = settings.get("group", 1) == 1 and set(settings.get("dilations", [1])) == {1}
    if weight is None or not (is_plain and len(size) == 4 and all(size)) or size[1] % BLOCK:
        return graph.nodes.append(node)
    _, channels, height, width = size
    top, left, bottom, right = settings.get("pads", [0] * 4)
    down, across = settings.get("strides", [1, 1])
    rows = graph.add("Transpose", node.input[0], perm=[0, 2, 3, 1])  # ONNX Runtime cancels these in pairs
    if weight.shape[2:] != (1, 1) or (down, across, top, left, bottom, right) != (1, 1, 0, 0, 0, 0):
        pixels = np.arange(height * width).reshape(height, width)
        padded = np.pad(pixels, ((top, bottom), (left, right)), constant_values=pixels.size)
        patches = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:])[::down, ::across]
        rows = graph.add("Reshape", rows, graph.constant([-1, channels]))
        rows = graph.add("Pad", rows, graph.constant([0, 0, 1, 0]))  # the zeros beyond the picture's edge
        rows = graph.add("Gather", rows, graph.constant(patches.ravel()))
        rows = graph.add("Reshape", rows, graph.constant([1, *patches.shape[:2], -1]))
    product = graph.add("MatMul", rows, graph.constant(weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))))
    product = graph.add("Add", product, node.input[2]) if node.input[2:] else product
    graph.add("Transpose", product, perm=[0, 3, 1, 2], output=node.output[0])


def _layer_inputs(model: onnx.ModelProto, views: Pixels) -> LayerInputs:
    layers, random = Rewriter(model).linears.values(), np.random.default_rng(0)
    names = sorted({each.rows for each in layers})
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])
    del model.graph.output[-len(names) :]
    kept: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for view in views:
        for name, given in zip(names, session.run(names, {"pixels": view[None]}), strict=True):
            rows = given.reshape(-1, given.shape[-1])
            # A ViT's first token and its largest values matter most, and chance would seldom pick them.
            kept[name].append(
                rows[[0, np.abs(rows).max(1).argmax(), *random.integers(len(rows), size=_ROWS - 2)]]
            )
    joined = {name: np.concatenate(own) for name, own in kept.items()}
    return {
        key_of(each.weight): Samples(each.weight, joined[each.rows], joined[each.rows][:0]) for each in layers
    }
