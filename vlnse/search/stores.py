"""Where a search keeps one member's tensors for a chunk of episodes. Its tickets are plain numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from vlnse.base.arrays import Ints
from vlnse.ensemble.runtime import Lengths, Named, Store
from vlnse.ensemble.spec import Ragged
from vlnse.search.storage import RecordFile

_ROWS = "/rows"  # the field of a state that says where its row numbers are listed, and how many there are


class ChunkMemory(Store):
    """The memory of all the chunk's episodes, as one padded batch. A ticket is an episode's place."""

    def keep(self, batch: Named, lengths: Lengths) -> Sequence[int]:
        self._batch = batch
        return range(len(lengths["tokens"]))

    def gather(self, tickets: Sequence[int]) -> Named:
        rows = torch.tensor(tickets)
        return {name: tensor.index_select(0, rows.to(tensor.device)) for name, tensor in self._batch.items()}


class PrefixStates(Store):
    """The state after each path prefix, on disk, so that any later ensemble can branch from it.

    The states of one call have all taken the same number of steps. Ticket -1 - e is episode e's first state.
    """

    def __init__(self, stem: Path, first: Named, ragged: Mapping[str, Ragged]):
        self._first = first = dict(sorted(first.items()))  # every round must lay records out alike
        growing = {name: ragged[name] for name in first if name in ragged and ragged[name].length != "tokens"}
        self._fixed = [name for name in first if name not in growing]
        self._growing = [
            _GrowingRows(
                stem.with_suffix(f".{length}"),
                first,
                {n: r for n, r in growing.items() if r.length == length},
            )
            for length in sorted({each.length for each in growing.values()})
        ]
        fields = [(name, first[name].dtype, first[name].shape[1:]) for name in self._fixed]
        fields.append((_ROWS, np.int64, (len(self._growing), 2)))
        self._states = RecordFile(stem.with_suffix(".states"), np.dtype(fields, align=True))

    def keep(self, batch: Named, lengths: Lengths) -> Sequence[int]:
        """`batch` has the states that follow those of the last `gather`."""
        records = np.zeros(len(lengths["tokens"]), self._states.dtype)
        for name in self._fixed:
            records[name] = batch[name]
        for place, rows in enumerate(self._growing):
            records[_ROWS][:, place] = rows.keep(batch, lengths)
        tickets: list[int] = self._states.append(records).tolist()
        return tickets

    def gather(self, tickets: Sequence[int]) -> Named:
        numbers = np.array(tickets)
        if tickets[0] < 0:
            for rows in self._growing:
                rows.gathered = None
            return {name: each[-1 - numbers] for name, each in self._first.items()}
        records = self._states.take(numbers)
        state = {name: records[name].copy() for name in self._fixed}
        for place, rows in enumerate(self._growing):
            state |= rows.gather(*records[_ROWS][:, place].T)
        return state


class _GrowingRows:
    """Tensors that gain rows along a walk. A state shares with the one before it each row that a step
    leaves in place, as DUET's does, or moves back by one, as those with a history do.
    """

    def __init__(self, stem: Path, first: Named, ragged: Mapping[str, Ragged]):
        self._ragged, self._length = ragged, next(iter(ragged.values())).length
        row = [(name, each.dtype, each.shape[2:]) for name, each in self._by_row(first).items()]
        self._rows = RecordFile(Path(f"{stem}.rows"), np.dtype(row, align=True))
        self._lists = RecordFile(Path(f"{stem}.lists"), np.dtype(np.int64))
        self.gathered: tuple[Named, Ints] | None = None  # the last batch by row, and its rows' numbers or -1

    def gather(self, starts: Ints, counts: Ints) -> Named:
        real = np.arange(counts.max()) < counts[:, None]
        numbers = self._lists.take(starts[:, None] + real * np.arange(real.shape[1]))
        records = self._rows.take(numbers)
        records[~real] = 0
        self.gathered = {name: records[name] for name in self._ragged}, np.where(real, numbers, -1)
        return {
            name: np.moveaxis(records[name], 1, ragged.axis).copy() for name, ragged in self._ragged.items()
        }

    def keep(self, batch: Named, lengths: Lengths) -> Ints:
        """(B, 2): each state's start and count, for `gather`."""
        new, counts = self._by_row(batch), np.array(lengths[self._length])
        real = np.arange(next(iter(new.values())).shape[1]) < counts[:, None]
        numbers = np.full(real.shape, -1)
        if self.gathered:
            old, known = self.gathered
            shift = int(self._length == "steps")
            width = min(known.shape[1], real.shape[1] - shift)
            same = [(new[name][:, shift:][:, :width] == old[name][:, :width]) for name in new]
            shared = np.all([each.all(tuple(range(2, each.ndim))) for each in same], 0)
            numbers[:, shift:][:, :width] = np.where(shared, known[:, :width], -1)
        is_fresh = real & (numbers < 0)
        fresh = np.zeros(is_fresh.sum(), self._rows.dtype)
        for name, each in new.items():
            fresh[name] = each[is_fresh]
        numbers[is_fresh] = self._rows.append(fresh)
        return np.column_stack([self._lists.append(numbers[real])[counts.cumsum() - counts], counts])

    def _by_row(self, state: Named) -> Named:
        return {name: np.moveaxis(state[name], ragged.axis, 1) for name, ragged in self._ragged.items()}
