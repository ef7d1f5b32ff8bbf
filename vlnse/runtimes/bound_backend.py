"""ONNX Runtime with I/O binding: only observations go to the device, and only scores come back."""

from functools import cache
from threading import Lock

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnxruntime import InferenceSession, OrtValue

from vlnse.base.arrays import Floats
from vlnse.ensemble.runtime import Named
from vlnse.ensemble.spec import MemberSpec
from vlnse.runtimes.device_store import PagedRuntime
from vlnse.runtimes.onnx_backend import CUDA, Graph
from vlnse.world.observation import ObservationBatch, TextBatch


class BoundRuntime(PagedRuntime):
    """It works under any provider, but pays only where the device is not the host."""

    def __init__(self, spec: MemberSpec, encoder: InferenceSession, stepper: InferenceSession):
        super().__init__(spec, Lock())
        self._encoder, self._stepper = Graph(encoder), Graph(stepper)
        self.provider = stepper.get_providers()[0]
        self._device = "cuda" if self.provider == CUDA else "cpu"
        self._tables: dict[str, OrtValue] = {}

    def _encode(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        results = self._call(self._encoder, text=text._asdict())
        return self._store(results["memory"]), self._store(results["state"])

    def _step(
        self, memory: Named, state: Named, batch: ObservationBatch[np.ndarray]
    ) -> tuple[Floats, Floats, Named]:
        values = self._fetch(memory | state)
        results = self._call(self._stepper, memory=values, state=values, seen=batch._asdict())
        step = results["step"]
        return step["scores"].numpy(), step["word_scores"].numpy(), self._store(results["next"])

    def _call(self, graph: Graph, **groups: Named) -> dict[str, Named]:
        return graph.grouped(self._run(graph.session, graph.feeds(groups)))

    def _fetch(self, rows: Named) -> Named:
        tables = [self._tables[name] for name in rows]
        found = self._run(self._mover("Gather", tables), _numbered(table=tables, rows=[*rows.values()]))
        return dict(zip(rows, found, strict=True))

    def _store(self, values: Named) -> Named:
        rows = {
            name: self.pages[name].take(value.shape()[: self.numbered_axes(name)])
            for name, value in values.items()
        }
        for name, value in values.items():
            self._grow(name, value)
        if names := [name for name in rows if rows[name].size]:
            tables = [self._tables[name] for name in names]
            feeds = _numbered(
                table=tables,
                rows=[rows[name][..., None] for name in names],
                new=[values[name] for name in names],
            )
            self._run(self._mover("ScatterND", tables), feeds, into=tables)  # in place, so nothing is copied
        return rows

    def _grow(self, name: str, like: OrtValue) -> None:
        old, capacity = self._tables.get(name), self.pages[name].capacity
        if old is None or old.shape()[0] < capacity:
            row = like.shape()[self.numbered_axes(name) :]
            grown = np.zeros((capacity, *row), helper.tensor_dtype_to_np_dtype(like.element_type()))
            if old is not None:
                grown[: old.shape()[0]] = old.numpy()
            self._tables[name] = OrtValue.ortvalue_from_numpy(grown, self._device)

    def _mover(self, operator: str, tables: list[OrtValue]) -> InferenceSession:
        return _row_session(operator, tuple(table.element_type() for table in tables), self.provider)

    def _run(
        self, session: InferenceSession, feeds: Named, into: list[OrtValue] | None = None
    ) -> list[OrtValue]:
        binding = session.io_binding()
        for name, value in feeds.items():
            if isinstance(value, OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        for place, output in enumerate(session.get_outputs()):
            if into:
                binding.bind_ortvalue_output(output.name, into[place])
            else:
                binding.bind_output(output.name, self._device)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()  # each session has a stream of its own
        return list(binding.get_outputs())


def _numbered(**lists: list[object]) -> Named:
    return {f"{kind}{place}": value for kind, values in lists.items() for place, value in enumerate(values)}


@cache
def _row_session(operator: str, types: tuple[int, ...], provider: str) -> InferenceSession:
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
    return InferenceSession(model.SerializeToString(), options, providers=[provider])
