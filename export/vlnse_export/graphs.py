"""One policy to two ONNX graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlnse.base.errors import InputError
from vlnse.base.precisions import Precision
from vlnse.bundle.scripts import random_walk
from vlnse.members.member import Member
from vlnse.models.policy import Policy, Tensors, as_tensors
from vlnse.models.registry import BUILT_IN
from vlnse.runtimes.onnx_backend import ENCODE_GRAPH, OVERFLOW_PROBE, STEP_GRAPH, Graph, open_session
from vlnse.world.observation import TextBatch, arrays_of, pack_text, with_arrays
from vlnse_export.int8 import save_overflow_probe, to_int8
from vlnse_export.layer_inputs import sample_inputs
from vlnse_export.rewriting import to_fp16
from vlnse_export.sensitivity import spare_layers
from vlnse_export.tracing import Rewrite, trace

Groups = dict[str, Tensors]


def export_graphs(member: Member, folder: Path, precision: Precision) -> float:
    """Returns the share of its linear layers' multiply-adds that int8 left in fp32."""
    policy = member.policy
    if precision != "int8":
        _export_somehow(policy, folder, [to_fp16 if precision == "fp16" else None] * 2)
        return 0.0
    if any(isinstance(module, nn.RNNBase) for module in policy.modules()):
        # An LSTM's rounding follows its batch, and int8 would magnify that.
        _export_somehow(policy, folder, [None] * 2)
        return 1.0
    spared = spare_layers(samples := sample_inputs(member))
    save_overflow_probe(folder / OVERFLOW_PROBE)
    graphs = zip(samples, spared.layers, strict=True)
    _export_somehow(policy, folder, [partial(to_int8, *own, type(policy) in BUILT_IN) for own in graphs])
    return spared.share


def _export_somehow(policy: Policy, folder: Path, rewrites: Sequence[Rewrite | None]) -> None:
    """torch's TorchScript exporter takes a second where its current one takes a minute, so it goes first."""
    reasons = []
    for dynamo in (False, True):
        try:
            _export(policy, folder, rewrites, dynamo)
            if type(policy) not in BUILT_IN:  # a trace may fix sizes that should vary, as in stock attention
                _run_other_shapes(policy, folder)
            return
        except OSError:
            raise
        except Exception as error:  # it may be any model, with operators that ONNX or its runtime lacks
            reasons.append(_first_cause(error))
    raise InputError(
        f"This {policy.arch} model cannot be exported to ONNX. Its `encode` and `step` must be traceable, "
        "and must not branch on a tensor's values.\n"
        f"  With TorchScript: {reasons[0]}\n  With torch.export: {reasons[1]}"
    )


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]


def _examples(policy: Policy, tokens: Sequence[int], steps: int) -> tuple[TextBatch[np.ndarray], list[Any]]:
    """A batch of texts, and each step's batch."""
    random, width = np.random.default_rng(0), policy.config.feature_width
    spaces, batches = [policy.batch_kind().first_space] * len(tokens), []
    for seen in zip(
        *(random_walk(random, width, [2 + count] * steps, True, policy.reads_parts) for count in tokens),
        strict=True,
    ):
        spaces = [space.after(own) for space, own in zip(spaces, seen, strict=True)]
        batches.append(policy.pack_batch(spaces))
    return pack_text([np.ones(length, np.int64) for length in tokens]), batches


def _export(policy: Policy, folder: Path, rewrites: Sequence[Rewrite | None], dynamo: bool) -> None:
    text, batches = _examples(policy, (2, 3), steps=3)  # so that no history is empty, or one row long
    text, (*earlier, seen) = as_tensors(text), map(as_tensors, batches)
    with torch.no_grad():
        memory, state = policy.start(text)
        for each in earlier:
            state = policy.step(memory, state, each).state

    def encode(inputs: Groups) -> Groups:
        memory, state = policy.start(TextBatch(**inputs["text"]))
        return {"memory": memory, "state": state}

    def step(inputs: Groups) -> Groups:
        result = policy.step(inputs["memory"], inputs["state"], with_arrays(seen, inputs["seen"]))
        scores = {"scores": result.scores, "word_scores": result.word_scores}
        outputs = {name: each for name, each in result.outputs.items() if name in policy.adds_outputs}
        return {"step": scores, "next": result.state, "outputs": outputs}

    _trace_groups(_Flat(policy, encode, {"text": text._asdict()}), folder / ENCODE_GRAPH, rewrites[0], dynamo)
    example = {"memory": memory, "state": state, "seen": arrays_of(seen)}
    _trace_groups(_Flat(policy, step, example), folder / STEP_GRAPH, rewrites[1], dynamo)


def _run_other_shapes(policy: Policy, folder: Path) -> None:
    encode, step = (Graph(open_session(folder / name, "cpu", 1)) for name in (ENCODE_GRAPH, STEP_GRAPH))
    for tokens in ((3,), (2, 2, 2)):
        text, [seen] = _examples(policy, tokens, steps=1)
        step(**encode(text=text._asdict()), seen=arrays_of(seen))


class _Flat(nn.Module):
    """A function of groups of named tensors, as the tracer wants it: a module over a flat list."""

    def __init__(self, policy: Policy, function: Callable[[Groups], Groups], example: Groups):
        super().__init__()
        self.policy, self.function, self.example = policy, function, example

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        inputs = {group: {name: next(remaining) for name in names} for group, names in self.example.items()}
        return tuple(_flatten(self.function(inputs)).values())


def _flatten(groups: Groups) -> Tensors:
    return {
        f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()
    }


def _trace_groups(flat: _Flat, path: Path, rewrite: Rewrite | None, dynamo: bool) -> None:
    def varying(full_name: str, tensor: Tensor) -> dict[int, str]:
        group, name = full_name.split("/", 1)
        axes: Sequence[int]
        if group == "outputs":
            axes = (0, 1) if flat.policy.adds_outputs[name].rows_of else (0,)
        elif group not in ("text", "seen", "step"):
            axes = (0, flat.policy.ragged[name].axis) if name in flat.policy.ragged else (0,)
        elif group == "step" or name in flat.policy.batch_kind().grids or not tensor.is_floating_point():
            axes = range(tensor.ndim)
        else:
            axes = (0,)
        return {axis: f"{full_name}:{axis}" for axis in axes}

    with torch.no_grad():
        inputs, outputs = _flatten(flat.example), _flatten(flat.function(flat.example))
    axes = {name: varying(name, tensor) for name, tensor in (inputs | outputs).items()}
    trace(flat, inputs, list(outputs), axes, path, rewrite, dynamo)
