"""Episodes' tensors on a GPU, paged like a KV cache.

Copying each episode's tensors into a batch would cost a kernel launch for each. Instead each named tensor
has one table on the device, and an episode has numbered rows in it: keys of (heads, L, 64) become (heads, L)
numbers. A HostStore cuts and pads those numbers as it would the values, and one gather makes the batch.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble.runtime import Lengths, Named, Store
from vlnse.ensemble.spec import Ragged
from vlnse.runtimes.host_store import HostStore, Kept

FIRST_ROWS = 4096


class Tables(ABC):
    """The few operations on a device's tensors that a DeviceStore needs."""

    @abstractmethod
    def describe(self, tensor: Any) -> tuple[Sequence[int], int]:
        """Its shape, and the bytes of an element."""

    @abstractmethod
    def grown(self, table: Any | None, shape: Sequence[int], like: Any) -> Any:
        """A table of this shape that begins with `table`, and goes on with zeros."""

    @abstractmethod
    def read(self, tables: Sequence[Any], rows: Sequence[Ints]) -> Sequence[Any]: ...

    @abstractmethod
    def write(self, tables: Sequence[Any], rows: Sequence[Ints], values: Sequence[Any]) -> None: ...


class DeviceStore(Store):
    """Tables double when they are full, and never shrink. Row 0 stays zeros, for padding."""

    def __init__(self, ragged: Mapping[str, Ragged], device: Tables):
        self._ragged, self._device, self._numbers = ragged, device, HostStore(ragged)
        self._tables: Named = {}
        self._row_bytes: dict[str, int] = {}
        self.in_use: dict[str, np.ndarray] = {}  # by table, a bool for each row
        self._released: deque[tuple[str, Ints]] = deque()  # any thread may drop a ticket, at any time
        self._lock = Lock()

    def keep(self, batch: Named, lengths: Lengths) -> list[Kept]:
        with self._lock:
            while self._released:
                name, rows = self._released.popleft()
                self.in_use[name][rows] = False
            free = {name: self._free_rows(name, tensor) for name, tensor in batch.items()}
            if names := [name for name in free if free[name].size]:
                self._device.write(*([part[name] for name in names] for part in (self._tables, free, batch)))
            # Only what episodes keep is marked as used, so the rows that took the padding stay free.
            return [self._hold(each.arrays) for each in self._numbers.keep(free, lengths)]

    def gather(self, tickets: Sequence[Kept]) -> Named:
        rows = self._numbers.gather(tickets)
        with self._lock:
            found = self._device.read([self._tables[name] for name in rows], list(rows.values()))
        return dict(zip(rows, found, strict=True))

    def _free_rows(self, name: str, tensor: Any) -> Ints:
        (shape, element), axes = self._device.describe(tensor), numbered_axes(self._ragged, name)
        count, in_use = math.prod(shape[:axes]), self.in_use.get(name, np.ones(1, bool))
        capacity = max(FIRST_ROWS, len(in_use))
        while capacity < in_use.sum() + count:
            capacity *= 2
        if capacity > len(in_use):
            # The table first: if the device has no memory for it, nothing has changed.
            self._tables[name] = self._device.grown(self._tables.get(name), [capacity, *shape[axes:]], tensor)
            self.in_use[name] = in_use = np.pad(in_use, (0, capacity - len(in_use)))
            self._row_bytes[name] = element * math.prod(shape[axes:])
        return np.flatnonzero(~in_use)[:count].reshape(shape[:axes])

    def _hold(self, episode: Named) -> Kept:
        for name, rows in episode.items():
            self.in_use[name][rows] = True
            weakref.finalize(rows, self._released.append, (name, rows.copy()))
        return Kept(episode, sum(rows.size * self._row_bytes[name] for name, rows in episode.items()))


def numbered_axes(ragged: Mapping[str, Ragged], name: str) -> int:
    """How many of a batched tensor's first axes its row numbers cover. The others make up a row."""
    return ragged[name].axis + 1 if name in ragged else 1
