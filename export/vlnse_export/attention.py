"""Our attention block in an int8 graph: one fused softmax, whose result padding cannot change.

ONNX Runtime's softmax deals a row's terms to the lanes of a vector in turn, and may add a last, partial
vector otherwise. So keys are padded to whole vectors, and each real term then has the same lane in any batch.

The instruction's KV cache is not padded at all. The graph takes it as a list, an array for each episode, and
attends episode by episode. Copying it into a padded batch at every step would cost more than the attention.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from vlnse_export.batch_invariance import add_ordered_product
from vlnse_export.rewriting import Rewriter, names_read

LANES = 16  # of AVX-512, the widest vector. Keys that others follow are padded to a multiple of this
LAST_LANES = 8  # enough for the last keys: x86 masks a partial vector, and the other CPUs have 4 lanes
_MASKED = np.float32(-np.inf)


class _Context(NamedTuple):
    keys: str  # (B, heads, W, H / heads), with each episode's real keys first
    values: str
    bias: str  # (B, 1, 1 or rows, W)


class _Attention(NamedTuple):
    queries: str  # (B, heads, rows, H / heads)
    contexts: list[_Context]  # side by side in one softmax
    scale: float
    scores: str  # (B, heads, rows, the sum of the contexts' W)
    mixed: str  # shaped as the queries


class FusedAttention:
    def __init__(self, graph: Rewriter):
        """Also turns the inputs that are a KV cache into lists."""
        found = [each for node in graph.graph.node if (each := _match(graph, node))]
        self._graph, self._uses = graph, Counter(names_read(graph.graph.node))
        self._found = {name: each for each in found for name in (each.scores, each.mixed)}
        self._caches = {
            name
            for pair in (each.contexts[-1][:2] for each in found)
            if all(name.startswith("memory/") and self._uses[name] == 1 for name in pair)
            for name in pair
        }
        for given in graph.graph.input:
            if given.name in self._caches:
                del given.type.tensor_type.shape.dim[0]
                given.type.CopyFrom(helper.make_sequence_type_proto(given.type))

    def replaces(self, node: onnx.NodeProto) -> bool:
        """If so, it has added what takes the node's place."""
        attention = self._found.get(node.output[0])
        if attention and node.output[0] == attention.mixed:
            is_cached = attention.contexts[-1].keys in self._caches
            _add_attention(self._graph, attention, is_cached, keeps_scores=self._uses[attention.scores] > 1)
        return attention is not None

    def gives(self, rows: str) -> bool:
        """Whether these are an attention's mixed values, only put in another order."""
        while maker := self._graph.made_by("Reshape", rows) or self._graph.made_by("Gather", rows):
            rows = maker.input[0]
        return rows in self._found


def _match(graph: Rewriter, node: onnx.NodeProto) -> _Attention | None:
    """softmax(queries @ keys.T * scale + bias) @ values"""
    if node.op_type != "MatMul":
        return None
    backwards = [node]
    for operator in ("Softmax", "Add", "Mul", "MatMul"):
        if not (maker := graph.made_by(operator, backwards[-1].input[0])):
            return None
        backwards.append(maker)
    _, _, biased, scaled, product = backwards
    transposed, scale = graph.made_by("Transpose", product.input[1]), graph.value_of(scaled.input[1])
    if not transposed or scale is None:
        return None
    whole = transposed.input[0], node.input[1], biased.input[1]
    joins = [join for name in whole if (join := graph.made_by("Concat", name))]
    parts = zip(*(join.input for join in joins), strict=True) if len(joins) == len(whole) else [whole]
    contexts = [_Context(*each) for each in parts]
    return _Attention(product.input[0], contexts, float(scale), biased.output[0], node.output[0])


def _add_attention(graph: Rewriter, attention: _Attention, is_cached: bool, keeps_scores: bool) -> None:
    *earlier, last = attention.contexts
    contexts = [_padded(graph, each, LANES) for each in earlier]
    contexts.append(last if is_cached else _padded(graph, last, LAST_LANES))
    if is_cached:
        mixed, *scores = _attend_by_episode(graph, attention._replace(contexts=contexts), keeps_scores)
    else:
        mixed, *scores = _attend(graph, attention.queries, contexts, attention.scale)
    graph.add("Identity", mixed, output=attention.mixed)
    if keeps_scores:  # without the padding that was added here
        parts = _columns(graph, scores[0], contexts, attention.contexts)
        graph.add("Concat", *parts, axis=-1, output=attention.scores)


def _attend(graph: Rewriter, queries: str, contexts: Sequence[_Context], scale: float) -> tuple[str, str]:
    """The mixed values and the scores, with or without a batch axis."""
    parts = [
        graph.add("Add", add_ordered_product(graph, queries, each.keys, factor=scale, transB=1), each.bias)
        for each in contexts
    ]
    if len(contexts) == 1:
        return add_ordered_product(graph, graph.add("Softmax", *parts), contexts[0].values), parts[0]
    # A product for each context. In a joint one, the first's padding would move the others' partial sums.
    scores = graph.add("Concat", *parts, axis=-1)
    weights = zip(_columns(graph, graph.add("Softmax", scores), contexts, contexts), contexts, strict=True)
    return graph.add("Sum", *(add_ordered_product(graph, own, each.values) for own, each in weights)), scores


def _attend_by_episode(graph: Rewriter, attention: _Attention, keeps_scores: bool) -> list[str]:
    """The last context's keys and values are lists."""
    *earlier, cache = attention.contexts
    count = graph.add("Squeeze", graph.add("Shape", cache.bias, end=1))
    episodes = graph.add("Range", graph.constant(0), count, graph.constant(1))

    def for_one(episode: str, queries: str, padded_bias: str, *others: str) -> list[str]:
        keys, values = (graph.add("SequenceAt", name, episode) for name in (cache.keys, cache.values))
        length = graph.add("Shape", keys, start=-2, end=-1)
        bias = graph.add("Slice", padded_bias, graph.constant([0]), length, graph.constant([-1]))
        contexts = [_Context(*others[first : first + 3]) for first in range(0, len(others), 3)]
        mixed, scores = _attend(graph, queries, [*contexts, _Context(keys, values, bias)], attention.scale)
        missing = graph.add("Sub", _width(graph, padded_bias), length)
        return [mixed, _pad(graph, scores, -1, missing, _MASKED)] if keeps_scores else [mixed]

    return graph.scan([episodes, attention.queries, cache.bias, *chain(*earlier)], for_one)


def _columns(
    graph: Rewriter, joined: str, contexts: Sequence[_Context], kept: Sequence[_Context]
) -> Iterator[str]:
    """Each context's part of `joined`, cut to the width of its fellow in `kept`."""
    first = graph.constant([0])
    for whole, part in zip(contexts, kept, strict=True):
        end = graph.add("Add", first, _width(graph, part.bias))
        yield graph.add("Slice", joined, first, end, graph.constant([-1]))
        first = graph.add("Add", first, _width(graph, whole.bias))


def _padded(graph: Rewriter, context: _Context, multiple: int) -> _Context:
    more = graph.add("Mod", graph.add("Neg", _width(graph, context.bias)), graph.constant([multiple]))

    def rows(name: str) -> str:
        if gather := graph.made_by("Gather", name):  # padding its indices spares a copy
            return graph.add("Gather", gather.input[0], _pad(graph, gather.input[1], -1, more, mode="edge"))
        return _pad(graph, name, -2, more)

    return _Context(rows(context.keys), rows(context.values), _pad(graph, context.bias, -1, more, _MASKED))


def _pad(
    graph: Rewriter, name: str, axis: int, more: str, value: object = None, mode: str = "constant"
) -> str:
    pads = graph.add("Concat", graph.constant([0]), more, axis=0)
    filling = "" if value is None else graph.constant(value)
    return graph.add("Pad", name, pads, filling, graph.constant([axis]), mode=mode)


def _width(graph: Rewriter, bias: str) -> str:
    return graph.add("Shape", bias, start=-1)
