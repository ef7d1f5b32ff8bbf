"""A function of tensors, captured once for each shape. A CUDA graph launches a whole step in one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from vlnse.models.policy import Tensors

Function: TypeAlias = Callable[..., Sequence[Tensors]]  # takes and gives groups of named tensors
# Further shapes run without a graph. None is ever dropped, since that would free the cuBLAS workspace
# that the others on its stream still use.
MOST_GRAPHS = 256

# A step and a start may run at once. Capturing takes both locks: torch allows no other launch meanwhile.
_LOCKS = {"start": Lock(), "step": Lock()}


class _Captured(NamedTuple):
    inputs: list[Tensors]  # a graph reads these very addresses
    launch: Callable[[], Sequence[Tensors]]


class CudaGraphs:
    """Of one kind of work, on a stream of its own. On a CPU, a launch just calls the function."""

    def __init__(self, device: torch.device, kind: Literal["start", "step"]):
        self._device, self._lock = device, _LOCKS[kind]
        self._captured: dict[object, _Captured] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []  # also those whose capture failed
        priority = -1 if kind == "step" else 0  # the lower goes first
        self._stream = torch.cuda.Stream(device, priority) if device.type == "cuda" else None
        # Graphs share their working memory, which is safe because outputs are copied out at once.
        self._pool: Any = torch.cuda.graph_pool_handle() if self._stream else None

    def __len__(self) -> int:
        return len(self._captured)

    def __call__(self, function: Function, *groups: Tensors) -> list[Tensors]:
        key = tuple(tensor.shape for group in groups for tensor in group.values())
        if key not in self._captured:
            self._capture(key, function, groups)
        with self._lock, self._on_stream():
            if captured := self._captured.get(key):
                for fixed, group in zip(captured.inputs, groups, strict=True):
                    for name, tensor in group.items():
                        fixed[name].copy_(tensor)
            results = captured.launch() if captured else function(*self._copies(groups))
            outputs = [{name: tensor.clone() for name, tensor in group.items()} for group in results]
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

    def _copies(self, groups: Sequence[Tensors]) -> list[Tensors]:
        return [{name: each.to(self._device, copy=True) for name, each in own.items()} for own in groups]

    def _capture(self, key: object, function: Function, groups: Sequence[Tensors]) -> None:
        if len(self) >= MOST_GRAPHS:
            return
        with _LOCKS["start"], _LOCKS["step"], self._on_stream():
            if key not in self._captured:  # another thread may have been first
                inputs = self._copies(groups)
                self._captured[key] = _Captured(inputs, self._record(partial(function, *inputs)))

    def _record(self, run: Callable[[], Sequence[Tensors]]) -> Callable[[], Sequence[Tensors]]:
        if self._stream is None:
            return run
        run()  # libraries set themselves up at their first call, which cannot be captured
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = run()

        def launch() -> Sequence[Tensors]:
            graph.replay()
            return outputs

        return launch
