"""One policy to two ONNX graphs."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from vlnse.bundle.manifest import Precision
from vlnse.bundle.scripts import random_observation
from vlnse.models.policy import Policy, Tensors, as_tensors
from vlnse.runtimes.onnx_backend import ENCODE_GRAPH, STEP_GRAPH
from vlnse.world.observation import ObservationBatch, TextBatch, pack_observations, pack_text
from vlnse_export.precision import INTEGER_PRODUCT, to_fp16, to_int8

OPSET = 20
Groups = dict[str, Tensors]
Rewrite = Callable[[onnx.ModelProto], None]

# The axes that vary, beside those of memory and state, which the policy declares.
_PACKED = {"slots": (0, 1), "mask": (0, 1)}


def export_graphs(policy: Policy, folder: Path, precision: Precision) -> None:
    # An LSTM's rounding follows the batch and cannot be moved to float64, so int8 would magnify it.
    recurrent = any(isinstance(module, nn.RNNBase) for module in policy.modules())
    rewrite = {"fp16": to_fp16, "int8": None if recurrent else to_int8}.get(precision)
    random = np.random.default_rng(0)
    text = as_tensors(pack_text([np.ones(length, np.int64) for length in (2, 3)]))
    observations = [random_observation(random, policy.config.feature_width, count, True) for count in (4, 6)]
    seen = as_tensors(pack_observations(observations, policy.needs_panorama))
    with torch.no_grad():
        memory, state = policy.start(text)
        state = policy.step(memory, state, seen).state  # a first state's history is empty

    def encode(inputs: Groups) -> Groups:
        memory, state = policy.start(TextBatch(**inputs["text"]))
        return {"memory": memory, "state": state}

    def step(inputs: Groups) -> Groups:
        result = policy.step(inputs["memory"], inputs["state"], ObservationBatch(**inputs["seen"]))
        return {"step": {"scores": result.scores, "word_scores": result.word_scores}, "next": result.state}

    _trace_groups(policy, encode, {"text": text._asdict()}, folder / ENCODE_GRAPH, rewrite)
    _trace_groups(
        policy, step, {"memory": memory, "state": state, "seen": seen._asdict()}, folder / STEP_GRAPH, rewrite
    )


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


def _trace_groups(
    policy: Policy, function: Callable[[Groups], Groups], example: Groups, path: Path, rewrite: Rewrite | None
) -> None:
    def varying(full_name: str) -> dict[int, str]:
        group, name = full_name.split("/", 1)
        if group in ("text", "seen"):
            axes = _PACKED.get(name, (0,))
        elif group == "step":
            axes = (0, 1)
        else:
            axes = (0, policy.ragged[name].axis) if name in policy.ragged else (0,)
        return {axis: f"{full_name}:{axis}" for axis in axes}

    with torch.no_grad():
        inputs, outputs = _flatten(example), _flatten(function(example))
    axes = {name: varying(name) for name in inputs | outputs}
    trace(_Flat(policy, function, example), inputs, list(outputs), axes, path, rewrite)


def trace(
    module: nn.Module,
    inputs: Tensors,
    outputs: list[str],
    axes: dict[str, dict[int, str]],
    path: Path,
    rewrite: Rewrite | None = None,
) -> None:
    """`axes` names those that vary, for each input and output."""
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
    ):
        traced = Path(scratch) / path.name  # past 2 GB, the exporter writes a file for each weight beside it
        # This exporter takes a second where torch.export takes a minute, and keeps an LSTM as one
        # operator. Whatever it gets wrong, verification refuses.
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(traced),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
        model = onnx.load(traced)
    if rewrite:
        rewrite(model)
    save_graph(model, path)


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """The matrices of linear layers go to a file of their own.

    ONNX Runtime repacks those straight from the file, which halves the time and the peak memory of
    loading. It would keep any other weight mapped, as it does fp16 on a CPU,
    and so crash if the file were then overwritten.
    """
    uses = Counter(name for node in model.graph.node for name in node.input)
    uses.subtract(node.input[1] for node in model.graph.node if node.op_type in ("Gemm", INTEGER_PRODUCT))
    matrices = path.with_suffix(".weights")
    matrices.write_bytes(b"")  # onnx would make it private, and a server may run as another user
    for weight in model.graph.initializer:
        if not uses[weight.name] and len(weight.dims) == 2 and weight.data_type != onnx.TensorProto.FLOAT16:
            set_external_data(weight, matrices.name)
    onnx.save(model, path)
