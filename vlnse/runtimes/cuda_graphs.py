"""A function of tensors, captured once for each shape. A CUDA graph launches a whole step in one call."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, TypeAlias

import torch

from vlnse.models.policy import Tensors

Function: TypeAlias = Callable[..., Sequence[Tensors]]  # takes and gives groups of named tensors
# Further shapes run without a graph. None is ever dropped, since that would free the cuBLAS workspace
# that the others on its stream still use.
MOST_GRAPHS = 256

_LOCK = Lock()  # for all, since a process can capture only one graph at a time


class _Captured(NamedTuple):
    inputs: list[Tensors]  # a graph reads these very addresses
    launch: Callable[[], Sequence[Tensors]]


class CudaGraphs:
    """On a CPU a launch calls the function again, on the same fixed inputs."""

    def __init__(self, device: torch.device):
        self._device = device
        self._captured: dict[object, _Captured] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # Graphs share their working memory, which is safe because outputs are copied out at once.
        self._pool: Any = torch.cuda.graph_pool_handle() if self._stream else None

    def __len__(self) -> int:
        return len(self._captured)

    def __call__(self, function: Function, *groups: Tensors) -> list[Tensors]:
        key = function.__name__, *(tensor.shape for group in groups for tensor in group.values())
        # A thread begins on GPU 0, whichever one has the weights. -1 selects none.
        with _LOCK, torch.cuda.device(self._device if self._stream else -1):
            if captured := self._captured.get(key):
                for fixed, group in zip(captured.inputs, groups, strict=True):
                    for name, tensor in group.items():
                        fixed[name].copy_(tensor)
            else:
                inputs = [{name: t.to(self._device, copy=True) for name, t in g.items()} for g in groups]
                captured = _Captured(inputs, partial(function, *inputs))
                if len(self) < MOST_GRAPHS:
                    self._captured[key] = captured = _Captured(inputs, self._capture(captured.launch))
            return [{name: tensor.clone() for name, tensor in group.items()} for group in captured.launch()]

    def _capture(self, run: Callable[[], Sequence[Tensors]]) -> Callable[[], Sequence[Tensors]]:
        if self._stream is None:
            return run
        main, side = torch.cuda.current_stream(), self._stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run()  # libraries set themselves up at their first call, which cannot be captured
        main.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
            outputs = run()

        def launch() -> Sequence[Tensors]:
            graph.replay()
            return outputs

        return launch
