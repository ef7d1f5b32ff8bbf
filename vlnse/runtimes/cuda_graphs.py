"""A function of tensors, recorded once for each shape. A CUDA graph launches a whole step in one call.

A graph reads and writes fixed addresses. All the graphs of one function use the same two buffers, one for
inputs and one for outputs, so a further shape takes no memory unless it is the largest yet.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from vlnse.models.policy import Tensors

Function: TypeAlias = Callable[..., Sequence[Tensors]]  # takes and gives groups of named tensors
# Further shapes run without a graph. None is ever dropped, since that would free the cuBLAS workspace
# that the others on its stream still use.
MOST_GRAPHS = 256
_ALIGNMENT = 256  # bytes

# A step and a start may run at once. Recording takes both locks: torch allows no other launch meanwhile.
_LOCKS = {"start": Lock(), "step": Lock()}


class Gathered(NamedTuple):
    """An input that is on the device already. `fill` writes it straight to where the graph reads it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[Tensor], object]


class _Layout:
    """Where groups of named tensors lie in a row of bytes."""

    def __init__(self, groups: Sequence[Mapping[str, Tensor | Gathered]]):
        self.nbytes, self._places = 0, list[dict[str, tuple[slice, torch.dtype, Sequence[int]]]]()
        for group in groups:
            self._places.append({})
            for name, each in group.items():
                size = math.prod(each.shape) * each.dtype.itemsize
                self._places[-1][name] = slice(self.nbytes, self.nbytes + size), each.dtype, each.shape
                self.nbytes += -(-size // _ALIGNMENT) * _ALIGNMENT

    def views(self, row: Tensor) -> list[Tensors]:
        return [
            {name: row[place].view(dtype).view(*shape) for name, (place, dtype, shape) in group.items()}
            for group in self._places
        ]


class _Buffer:
    """Graphs that were recorded before it grew keep the smaller memory that they know."""

    def __init__(self, device: torch.device):
        self._bytes, self.total_bytes = torch.empty(0, dtype=torch.uint8, device=device), 0

    def first(self, count: int) -> Tensor:
        if count > len(self._bytes):
            self._bytes = self._bytes.new_zeros(max(count, 3 * len(self._bytes) // 2))
            self.total_bytes += len(self._bytes)
        return self._bytes[:count]


class _Shape:
    """The function at one shape of its inputs."""

    def __init__(self, host: Tensors, gathered: Sequence[Mapping[str, Gathered]], buffer: _Buffer):
        layout, on_host = _Layout([host, *gathered]), _Layout([host])
        row = buffer.first(layout.nbytes)
        self.inputs, self._uploaded = layout.views(row), row[: on_host.nbytes]
        self._staging = torch.zeros(on_host.nbytes, dtype=torch.uint8)
        self._staged = {name: each.numpy() for name, each in on_host.views(self._staging)[0].items()}
        self.launch: Callable[[], object] | None = None
        self.layout, self.outputs = _Layout([]), row[:0]

    def load(self, host: Tensors, gathered: Sequence[Mapping[str, Gathered]]) -> None:
        """The host's tensors cross the bus in one transfer."""
        for name, tensor in host.items():
            self._staged[name][...] = tensor.numpy()
        self._uploaded.copy_(self._staging)
        for fixed, group in zip(self.inputs[1:], gathered, strict=True):
            for name, each in group.items():
                each.fill(fixed[name])


class CudaGraphs:
    """Of one kind of work, on a stream of its own. On a CPU, a launch just calls the function."""

    def __init__(self, device: torch.device, kind: Literal["start", "step"]):
        self._device, self._lock = device, _LOCKS[kind]
        self._recorded: dict[object, _Shape] = {}
        self._inputs, self._outputs = _Buffer(device), _Buffer(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # also those whose recording failed
        priority = -1 if kind == "step" else 0  # the lower goes first
        self._stream = torch.cuda.Stream(device, priority) if device.type == "cuda" else None
        # Graphs share their working memory too, which is safe because only one runs at a time.
        self._pool: Any = torch.cuda.graph_pool_handle() if self._stream else None

    def __len__(self) -> int:
        return len(self._recorded)

    @property
    def nbytes(self) -> int:
        """That all the graphs' inputs and outputs take on the device."""
        return self._inputs.total_bytes + self._outputs.total_bytes

    def __call__(
        self, function: Function, host: Tensors, *gathered: Mapping[str, Gathered]
    ) -> Sequence[Tensors]:
        groups: list[Mapping[str, Tensor | Gathered]] = [host, *gathered]
        key = tuple(each.shape for group in groups for each in group.values())
        if key not in self._recorded and len(self) < MOST_GRAPHS:
            with _LOCKS["start"], _LOCKS["step"], self._on_stream():
                if key not in self._recorded:  # another thread may have been first
                    self._recorded[key] = self._record(function, host, gathered)
        with self._lock, self._on_stream():
            shape = self._recorded.get(key) or _Shape(host, gathered, self._inputs)
            shape.load(host, gathered)
            if shape.launch:
                shape.launch()
                outputs: Sequence[Tensors] = shape.layout.views(shape.outputs.clone())
            else:
                outputs = [
                    {name: each.clone() for name, each in own.items()} for own in function(*shape.inputs)
                ]
        for tensor in (each for group in outputs for each in group.values() if each.is_cuda):
            tensor.record_stream(torch.cuda.current_stream(self._device))  # the stores read it there
        return outputs

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """It ends by waiting on the host. If the main stream waited, steps would queue behind a start."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

    def _record(
        self, function: Function, host: Tensors, gathered: Sequence[Mapping[str, Gathered]]
    ) -> _Shape:
        shape = _Shape(host, gathered, self._inputs)
        shape.load(host, gathered)
        # This call also lets libraries set themselves up, which cannot be recorded.
        shape.layout = _Layout(function(*shape.inputs))
        shape.outputs = self._outputs.first(shape.layout.nbytes)
        inputs, outputs = shape.inputs, shape.layout.views(shape.outputs)

        def run() -> None:
            for fixed, group in zip(outputs, function(*inputs), strict=True):
                for name, tensor in group.items():
                    fixed[name].copy_(tensor)

        shape.launch = run
        if self._stream:
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
            shape.launch = graph.replay
        return shape
