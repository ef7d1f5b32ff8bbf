"""A function of arrays, recorded once for each shape. A CUDA graph launches a whole step in one call."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from vlnse.models.policy import Tensors

Function: TypeAlias = Callable[..., Sequence[Tensor]]  # takes groups of named tensors
MOST_RECORDINGS = 256


class _Recording(NamedTuple):
    inputs: list[Tensors]  # a graph reads these very addresses
    replay: Callable[[], Sequence[Tensor]]


class Replays:
    """On a CPU a replay calls the function again, on the same fixed inputs. It is not thread-safe."""

    def __init__(self, device: torch.device):
        self._device = device
        self._recordings: OrderedDict[object, _Recording] = OrderedDict()
        self._pool: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self._recordings)

    def __call__(self, function: Function, *groups: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Recording runs `function` more than once, so running it twice must be as good as once."""
        key = function.__name__, *(array.shape for group in groups for array in group.values())
        if recording := self._recordings.get(key):
            self._recordings.move_to_end(key)
            for fixed, group in zip(recording.inputs, groups, strict=True):
                for name, array in group.items():
                    fixed[name].copy_(torch.from_numpy(array))
        else:
            inputs = [{name: torch.tensor(a, device=self._device) for name, a in g.items()} for g in groups]
            recording = self._recordings[key] = _Recording(inputs, self._record(partial(function, *inputs)))
            if len(self) > MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        return [output.cpu().numpy() for output in recording.replay()]

    def forget(self) -> None:
        """Call it when a tensor that the functions use has moved."""
        self._recordings.clear()

    def _record(self, run: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
        if self._stream is None:
            return run
        main, side = torch.cuda.current_stream(), self._stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run()  # libraries set themselves up at their first call, which cannot be recorded
        main.wait_stream(side)
        # Graphs share their working memory, which is safe because outputs are copied out at once.
        if not self._recordings:  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
            outputs = run()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay
