"""A torch module to an ONNX file."""

import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx.external_data_helper import set_external_data
from torch import nn

from vlnse.models.policy import Tensors
from vlnse_export.int8 import INTEGER_PRODUCT

OPSET = 20
Rewrite = Callable[[onnx.ModelProto], None]


def trace(
    module: nn.Module,
    inputs: Tensors,
    outputs: list[str],
    axes: dict[str, dict[int, str]],
    path: Path,
    rewrite: Rewrite | None = None,
    dynamo: bool = False,
) -> None:
    """`axes` names those that vary, for each input and output."""
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        _unheard(),
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
    ):
        traced = Path(scratch) / path.name  # past 2 GB, the exporter writes a file for each weight beside it
        shapes = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs)
        varying: dict[str, Any] = {"dynamic_shapes": (shapes,)} if dynamo else {"dynamic_axes": axes}
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(traced),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamo=dynamo,
            verbose=False,
            **varying,
        )
        model = onnx.load(traced)
    if rewrite:
        rewrite(model)
    save_graph(model, path)


@contextmanager
def _unheard() -> Iterator[None]:
    """Both exporters print whole graphs when they fail, partly from C++, and no setting stops that."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            for descriptor in kept:
                os.dup2(nowhere.fileno(), descriptor)
            yield
        finally:
            for descriptor, original in kept.items():
                os.dup2(original, descriptor)
                os.close(original)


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
