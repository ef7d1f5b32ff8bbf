"""Exported members under ONNX Runtime. Nothing here needs torch."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.device_names import gpu_number
from vlnse.ensemble.runtime import Backend, Named
from vlnse.ensemble.spec import MemberSpec
from vlnse.runtimes.cuda_provider import open_on_cuda, uses_cuda
from vlnse.runtimes.ort import CPU, onnxruntime
from vlnse.runtimes.shared_weights import open_on_cpu
from vlnse.world.observation import TextBatch, arrays_of

ENCODE_GRAPH, STEP_GRAPH, OVERFLOW_PROBE = "encode.onnx", "step.onnx", "overflow.onnx"
THREADED_BYTES = 8_000_000  # in a smaller graph, waking a second thread costs more than it saves

# Sessions with threads or a GPU of their own. A forked child can neither run these nor free them.
tied_to_process = WeakSet[onnxruntime.InferenceSession]()


def _abandon_inherited() -> None:
    for session in tied_to_process:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # so that not even the exit frees it


os.register_at_fork(after_in_child=_abandon_inherited)


def open_session(path: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    """`device` is auto, cpu, cuda or cuda:N."""
    options = onnxruntime.SessionOptions()
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.stem}.*"))
    options.intra_op_num_threads = threads if size > THREADED_BYTES else 1
    options.log_severity_level = 4  # its failures reach us as exceptions
    options.enable_cpu_mem_arena = False  # the arena would keep the largest batch's memory for ever
    options.enable_mem_pattern = False  # it would keep a plan for every shape that it has seen
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle pools would fight for cores
    if path.name in (ENCODE_GRAPH, STEP_GRAPH):  # see convolutions.py. Its default of 128 suits pictures
        options.add_session_config_entry("mlas.nchwc_pointwise_conv_max_input_channel_batch", "768")
    if _overflows(path.with_name(OVERFLOW_PROBE)):
        options.add_session_config_entry("session.x64quantprecision", "1")  # the same sums, more slowly

    if uses_cuda(device):
        session = open_on_cuda(path, options, gpu_number(device) or 0)
    else:
        session = open_on_cpu(path, options)
    session.disable_fallback()
    if options.intra_op_num_threads > 1 or session.get_providers()[0] != CPU:
        tied_to_process.add(session)
    return session


def _overflows(probe: Path) -> bool:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits. Only int8 graphs have a probe beside them."""
    if not probe.exists():
        return False
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    [shares] = onnxruntime.InferenceSession(str(probe), options, providers=[CPU]).run(None, {})
    return not np.allclose(shares, 1)


class Graph:
    """Inputs and outputs are named "<group>/<name>"."""

    def __init__(self, session: onnxruntime.InferenceSession):
        self.session = session
        self.inputs = [(node.name, *node.name.split("/", 1)) for node in session.get_inputs()]
        self.outputs = [node.name.split("/", 1) for node in session.get_outputs()]

    def __call__(self, **groups: Named) -> dict[str, Named]:
        values = self.run({full: groups[group][name] for full, group, name in self.inputs})
        results: dict[str, Named] = {}
        for (group, name), value in zip(self.outputs, values, strict=True):
            results.setdefault(group, {})[name] = value
        return results

    def run(self, feeds: Named) -> Sequence[Any]:
        return list(self.session.run(None, feeds))


class OnnxBackend(Backend):
    def __init__(self, spec: MemberSpec, encoder: Graph, stepper: Graph):
        self.spec, self.provider = spec, stepper.session.get_providers()[0]
        self._encoder, self._stepper = encoder, stepper
        lists = (node.name for node in stepper.session.get_inputs() if node.type.startswith("seq("))
        self.listed = {name.removeprefix("memory/") for name in lists}

    def start(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        results = self._encoder(text=text._asdict())
        return results["memory"], results["state"]

    def step(self, memory: Named, state: Named, seen: Any) -> tuple[Floats, Floats, Named, Named]:
        results = self._stepper(memory=memory, state=state, seen=arrays_of(seen))
        [step] = self.to_host(results["step"])
        outputs = self.to_host(results["outputs"])[0] if "outputs" in results else {}
        outputs = {name: each[None] for name, each in outputs.items()}
        return step["scores"][None], step["word_scores"][None], results["next"], outputs
