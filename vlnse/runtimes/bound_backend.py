"""ONNX Runtime with I/O binding: only observations go to the device, and only scores come back."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from vlnse.base.arrays import Ints
from vlnse.ensemble.runtime import Named
from vlnse.runtimes.device_store import Tables
from vlnse.runtimes.onnx_backend import Graph, OnnxBackend
from vlnse.runtimes.ort import CPU, CUDA, onnxruntime

InferenceSession: TypeAlias = onnxruntime.InferenceSession
OrtValue: TypeAlias = onnxruntime.OrtValue


class BoundGraph(Graph):
    def run(self, feeds: Named) -> Sequence[Any]:
        return _run(self.session, feeds)


class BoundBackend(OnnxBackend):
    """Of BoundGraphs. It works under any provider, but pays only where the device is not the host."""

    def to_host(self, tensors: Named) -> list[Named]:
        return [{name: value.numpy().copy() for name, value in tensors.items()}]

    def from_host(self, members: Sequence[Named]) -> Named:
        device = _device(self._stepper.session)
        return {name: OrtValue.ortvalue_from_numpy(array, *device) for name, array in members[0].items()}


class OnnxTables(Tables):
    def __init__(self, beside: InferenceSession):
        self._device = _device(beside)

    def describe(self, tensor: OrtValue) -> tuple[Sequence[int], int]:
        return tensor.shape(), helper.tensor_dtype_to_np_dtype(tensor.element_type()).itemsize

    def grown(self, table: OrtValue | None, shape: Sequence[int], like: OrtValue) -> OrtValue:
        grown = np.zeros(shape, helper.tensor_dtype_to_np_dtype(like.element_type()))
        if table is not None:
            grown[: table.shape()[0]] = table.numpy()
        return OrtValue.ortvalue_from_numpy(grown, *self._device)

    def read(self, tables: Sequence[OrtValue], rows: Sequence[Ints]) -> Sequence[OrtValue]:
        return _run(self._mover("Gather", tables), _numbered(table=tables, rows=rows))

    def write(self, tables: Sequence[OrtValue], rows: Sequence[Ints], values: Sequence[OrtValue]) -> None:
        feeds = _numbered(table=tables, rows=[each[..., None] for each in rows], new=values)
        _run(self._mover("ScatterND", tables), feeds, into=tables)  # in place, so nothing is copied

    def _mover(self, operator: str, tables: Sequence[OrtValue]) -> InferenceSession:
        return _row_session(operator, tuple(table.element_type() for table in tables), self._device)


def _device(session: InferenceSession) -> tuple[str, int]:
    """Its kind and number."""
    cuda = session.get_provider_options().get(CUDA)
    return ("cuda", int(cuda["device_id"])) if cuda else ("cpu", 0)


def _run(session: InferenceSession, feeds: Named, into: Sequence[OrtValue] = ()) -> list[OrtValue]:
    binding, device = session.io_binding(), _device(session)
    for name, value in feeds.items():
        if isinstance(value, np.ndarray):
            binding.bind_cpu_input(name, value)
        else:
            binding.bind_ortvalue_input(name, value)
    for place, output in enumerate(session.get_outputs()):
        if into:
            binding.bind_ortvalue_output(output.name, into[place])
        else:
            binding.bind_output(output.name, *device)
    # Binding waits for its own copies, and a run for its own stream. The binding's `synchronize` methods
    # would wait for the whole device, and so for every other member's work and for starts.
    session.run_with_iobinding(binding)
    return list(binding.get_outputs())


def _numbered(**lists: Sequence[object]) -> Named:
    return {f"{kind}{place}": value for kind, values in lists.items() for place, value in enumerate(values)}


@cache
def _row_session(operator: str, types: tuple[int, ...], device: tuple[str, int]) -> InferenceSession:
    """Gathers from, or scatters into, one table of each of these element types."""
    nodes, inputs, outputs = [], [], []
    for place, kind in enumerate(types):
        own = {f"table{place}": kind, f"rows{place}": TensorProto.INT64}
        own |= {f"new{place}": kind} if operator == "ScatterND" else {}
        nodes.append(helper.make_node(operator, list(own), [f"result{place}"]))
        inputs += [helper.make_tensor_value_info(name, element, None) for name, element in own.items()]
        outputs.append(helper.make_tensor_value_info(f"result{place}", kind, None))
    model = helper.make_model(
        helper.make_graph(nodes, operator, inputs, outputs),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=8,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    provider = (CUDA, {"device_id": device[1]}) if device[0] == "cuda" else CPU
    return InferenceSession(model.SerializeToString(), options, providers=[provider])
