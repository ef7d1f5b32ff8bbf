"""Memory and state that stay on a device.

Copying each episode's tensors into a batch would cost a kernel launch for each. Instead each named tensor
has one table on the device, and handles hold the numbers of their rows: keys of (heads, L, 64) become
(heads, L) numbers. `Runtime` stacks and pads those as it would the values, and one gather makes the batch.
"""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble.runtime import Handle, Named, Runtime, Stepped
from vlnse.ensemble.spec import MemberSpec
from vlnse.world.observation import ObservationBatch

FIRST_ROWS = 4096


class Pages:
    """Which rows of one table are in use. A row is free once no array of row numbers holds it."""

    def __init__(self) -> None:
        self._holders = np.zeros(FIRST_ROWS, np.int32)
        self._holders[0] = 1  # stays zeros, for padding
        self._released: deque[Ints] = deque()  # any thread may drop a handle, at any time

    @property
    def capacity(self) -> int:
        return len(self._holders)

    def take(self, shape: Sequence[int]) -> Ints:
        while self._released:
            self._holders[self._released.popleft()] -= 1
        count = math.prod(shape)
        while len(free := np.flatnonzero(self._holders == 0)) < count:
            self._holders = np.pad(self._holders, (0, self.capacity))
        rows = free[:count].reshape(shape).copy()
        self.hold(rows)
        return rows

    def hold(self, rows: Ints) -> None:
        self._holders[rows] += 1
        weakref.finalize(rows, self._released.append, rows.copy())


class PagedRuntime(Runtime):
    """`_encode` and `_step` take and give row numbers, and keep their tables as long as `pages` say."""

    def __init__(self, spec: MemberSpec, turn: AbstractContextManager[object]):
        """Batches take turns, since each may move the tables."""
        self.spec, self._turn = spec, turn
        self.pages: dict[str, Pages] = defaultdict(Pages)

    def start(self, instructions: Sequence[Ints]) -> list[Handle]:
        with self._turn:
            return super().start(instructions)

    def step(self, handles: Sequence[Handle], batch: ObservationBatch[np.ndarray]) -> Stepped:
        with self._turn:
            return super().step(handles, batch)

    def split(self, batch: Named, lengths: Sequence[tuple[int, int]]) -> list[Named]:
        episodes = super().split(batch, lengths)
        for episode in episodes:
            for name, rows in episode.items():
                self.pages[name].hold(rows)
        return episodes

    def numbered_axes(self, name: str) -> int:
        """How many of a batched tensor's first axes its row numbers cover. The others make up a row."""
        ragged = self.spec.ragged.get(name)
        return ragged.axis + 1 if ragged else 1
