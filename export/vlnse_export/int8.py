"""Rewrites a graph's linear layers in int8. Memory, state and all between the layers stay fp32.

Each row of a layer's input has its own scale, so nothing is clipped and no episode moves another's scores.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from vlnse.base.arrays import Floats
from vlnse.models.policy import ANGLE_REPEATS, ANGLE_WIDTH
from vlnse_export.attention import FusedAttention
from vlnse_export.batch_invariance import add_invariant
from vlnse_export.layer_inputs import LayerInputs, key_of
from vlnse_export.quantisation import LEVELS, channel_factors, integer_weights, rotation
from vlnse_export.rewriting import MICROSOFT, Linear, Rewriter

INTEGER_PRODUCT = "MatMulIntegerToFloat"
_OPSET = 21  # the first that rounds with a scale for each row. No operator that torch writes changes in it
_ZERO = np.uint8(128)  # x86 multiplies unsigned inputs by signed weights
_NARROW = 64  # channels


class _Input(NamedTuple):
    """Layers that read the same rows share one, as queries, keys and values do."""

    factors: Floats | None  # (inputs,), if the rows are scaled
    levels: str  # (..., inputs) uint8
    steps: str  # (..., 1), from one level to the next
    is_signed: bool  # and so rotated, if it is scaled. Otherwise its zero is level 0


def to_int8(
    samples: LayerInputs, spared: set[bytes], built_in: bool, model: onnx.ModelProto, is_batched: bool = True
) -> None:
    """Only a `built_in` architecture is known to put its padding last, as fused attention needs.

    A graph that is not batched needs no care that one row leaves another alone.
    """
    graph = Rewriter(model)
    attention = FusedAttention(graph) if built_in else None
    keys = {name: key_of(each.weight) for name, each in graph.linears.items()}
    graph.linears = {name: each for name, each in graph.linears.items() if keys[name] not in spared}
    next(each for each in model.opset_import if not each.domain).version = _OPSET
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, True))
    readers: dict[str, list[Floats]] = defaultdict(list)
    for each in graph.linears.values():
        readers[each.rows].append(each.weight)
    inputs: dict[str, _Input] = {}

    def linear(layer: Linear) -> None:
        rows, weight = layer.rows, layer.weight
        if parts := _joined_with_angles(graph, rows):
            # An angle's rounding error would repeat with it, and outweigh all others. Folded, it is cheap.
            (rows, angles), (weight, repeated) = parts, np.hsplit(weight, [-ANGLE_WIDTH])
            folded = graph.constant(repeated.reshape(len(weight), ANGLE_REPEATS, -1).sum(1).T)
            layer = layer._replace(bias=graph.add("Gemm", angles, folded, *filter(None, [layer.bias])))
        sampled, width = samples.get(keys[layer.output]), weight.shape[1]
        usual = sampled.rows[:, :width] if sampled else weight[:0]  # only an nn.Linear can be watched
        if not is_batched and (pixels := _patches_of(graph, rows)):
            inputs[layer.rows] = _add_patches(graph, rows, pixels, weight, usual)
        elif layer.rows not in inputs:
            factors, is_signed = None, is_batched or not _is_wide_and_rectified(graph, rows, width)
            if not (attention and attention.gives(rows)):  # means of values have no outliers to spread
                factors = channel_factors([each[:, :width] for each in readers[layer.rows]], usual)
                factors, rows = _add_evening(graph, rows, factors, layer.flat, is_signed)
            inputs[layer.rows] = _Input(
                factors, *_add_rounding(graph, rows, width, layer.flat, is_signed), is_signed
            )
        factors, levels, steps, is_signed = inputs[layer.rows]
        integers, scales = integer_weights(weight, factors, usual, rotated=is_signed)
        constants = graph.constant(integers), steps, graph.constant(scales)
        # The weights' zero is optional, but without it ONNX Runtime 1.26 aborts when it makes them unsigned.
        zeros = graph.constant(_ZERO * is_signed), graph.constant(np.int8(0))
        graph.finish(layer, graph.add(INTEGER_PRODUCT, levels, *constants, *zeros, domain=MICROSOFT))

    def other(node: onnx.NodeProto) -> None:
        if not is_batched:
            graph.nodes.append(node)
        elif not (attention and attention.replaces(node)):
            add_invariant(graph, node)

    graph.rewrite(linear, other)


def _is_wide_and_rectified(graph: Rewriter, rows: str, width: int) -> bool:
    """Whether they come from a ReLU, and have only been moved about since.

    Such rows get twice the levels, and their zeros stay exact. That does nearly as well as a rotation, which
    costs a ResNet a fifth of its time. Only its first, narrow layers need one.
    """
    while (maker := graph.makers.get(rows)) and maker.op_type in ("Transpose", "Reshape", "MaxPool", "Pad"):
        rows = maker.input[0]
    return width > _NARROW and bool(graph.made_by("Relu", rows))


def _add_evening(
    graph: Rewriter, rows: str, factors: Floats, flat: bool, is_signed: bool
) -> tuple[Floats, str]:
    """Scales the channels, and rotates signed rows. Returns the factors that it used, and the new rows."""
    if not is_signed:
        return np.abs(factors), graph.add("Mul", rows, graph.constant(np.abs(factors)))
    matrix = rotation(len(factors))
    blocks = graph.add(
        "Reshape", graph.add("Mul", rows, graph.constant(factors)), graph.constant([-1, len(matrix)])
    )
    shape = graph.constant([-1, len(factors)]) if flat else graph.add("Shape", rows)
    return factors, graph.add("Reshape", graph.add("MatMul", blocks, graph.constant(matrix)), shape)


def _add_steps(graph: Rewriter, rows: str, is_signed: bool, *axes: str, **settings: int) -> tuple[str, str]:
    """The largest values, and the steps from one level to the next."""
    peaks = graph.add("ReduceMax", graph.add("Abs", rows) if is_signed else rows, *axes, **settings)  # type: ignore[arg-type]
    return peaks, graph.add("Mul", peaks, graph.constant(np.float32(1 / (LEVELS if is_signed else 255))))


def _add_rounding(graph: Rewriter, rows: str, width: int, flat: bool, is_signed: bool) -> tuple[str, str]:
    """The levels and the steps."""
    # With no rows at all, as at HAMT's first step, ONNX Runtime 1.26 mistakes an axis of -1.
    peaks, steps = _add_steps(graph, rows, is_signed, graph.constant([1 if flat else -1]))
    # Each row must also have its own zero. This makes them in one operator.
    zeros = graph.add(
        "QuantizeLinear", peaks, graph.constant(np.float32(np.inf)), graph.constant(_ZERO * is_signed)
    )
    # A row of zeros gets arbitrary levels, which its step of zero then cancels.
    return graph.add("QuantizeLinear", rows, steps, zeros, axis=-1, block_size=width), steps


def _patches_of(graph: Rewriter, rows: str) -> tuple[str, str, int] | None:
    """If these rows are a convolution's patches: their pixels (P, C), those pixels' numbers, and C."""
    joined = graph.made_by("Reshape", rows)
    gather = joined and graph.made_by("Gather", joined.input[0])
    padded = gather and graph.made_by("Pad", gather.input[0])
    pixels = padded and graph.made_by("Reshape", padded.input[0])
    if not (gather and pixels) or (shape := graph.value_of(pixels.input[1])) is None:
        return None
    return gather.input[0], gather.input[1], int(shape[1])


def _add_patches(
    graph: Rewriter, rows: str, source: tuple[str, str, int], weight: Floats, usual: Floats
) -> _Input:
    """Each pixel is in nine patches, so it is rounded before they are cut. They must then share one step."""
    pixels, numbers, channels = source
    factors = channel_factors([weight.reshape(-1, channels)], usual.reshape(-1, channels))
    is_signed = not _is_wide_and_rectified(graph, pixels, channels)
    factors, pixels = _add_evening(graph, pixels, factors, True, is_signed)
    _, step = _add_steps(graph, pixels, is_signed, keepdims=0)
    levels = graph.add("QuantizeLinear", pixels, step, graph.constant(_ZERO * is_signed))
    levels = graph.add("Reshape", graph.add("Gather", levels, numbers), graph.makers[rows].input[1])
    return _Input(np.tile(factors, weight.shape[1] // channels), levels, step, is_signed)


def _joined_with_angles(graph: Rewriter, rows: str) -> tuple[str, str] | None:
    """If `with_angles` made these rows: from which values (N, D) and angles (N, 4)."""
    joined = graph.makers.get(rows)
    if not joined or joined.op_type != "Concat" or len(joined.input) != 2:
        return None
    tile = graph.makers.get(joined.input[1])
    if tile and tile.op_type == "Tile" and np.array_equal(graph.value_of(tile.input[1]), [1, ANGLE_REPEATS]):  # type: ignore[arg-type]
        return joined.input[0], tile.input[0]
    return None


def save_overflow_probe(path: Path) -> None:
    """A graph that gives 1 where the CPU adds the largest products rightly. `open_session` runs it."""
    model = helper.make_model(
        helper.make_graph([], "probe", [], [helper.make_tensor_value_info("share", TensorProto.FLOAT, None)]),
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=8,
    )
    graph, width = Rewriter(model), 64
    largest = np.full((4, width), 255, np.uint8), np.full((width, 16), LEVELS, np.int8)
    scales = np.float32(1 / 255), np.float32(1 / LEVELS / width)
    graph.add(INTEGER_PRODUCT, *map(graph.constant, (*largest, *scales)), output="share", domain=MICROSOFT)
    model.graph.node.extend(graph.nodes)
    onnx.save(model, path)
