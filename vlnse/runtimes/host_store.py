"""Episodes' tensors in main memory, as numpy arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlnse.ensemble.runtime import Lengths, Named, Store
from vlnse.ensemble.spec import Ragged


class Kept(NamedTuple):
    arrays: Named  # without the batch axis, and without padding
    nbytes: int


class HostStore(Store):
    def __init__(self, ragged: Mapping[str, Ragged], listed: Collection[str] = ()):
        """`gather` gives each of the `listed` as a list of the episodes' own arrays, which copies nothing."""
        self._ragged, self._listed = ragged, listed

    def keep(self, batch: Named, lengths: Lengths) -> list[Kept]:
        """It copies, so that no episode keeps a whole batch alive."""
        columns = []
        for name, array in batch.items():
            if ragged := self._ragged.get(name):
                before = (slice(None),) * (ragged.axis - 1)
                pairs = zip(array, lengths[ragged.length], strict=True)
                columns.append([own[(*before, slice(length))].copy() for own, length in pairs])
            else:
                columns.append([array[row, ...].copy() for row in range(len(array))])
        episodes = zip(*columns, strict=True) if columns else [()] * len(lengths["tokens"])
        return [
            Kept(dict(zip(batch, own, strict=True)), sum([each.nbytes for each in own])) for own in episodes
        ]

    def gather(self, tickets: Sequence[Kept]) -> Named:
        if len(tickets) == 1:
            arrays = tickets[0].arrays.items()
            return {name: [array] if name in self._listed else array[None] for name, array in arrays}
        batch: Named = {}
        for name, first in tickets[0].arrays.items():
            parts = [ticket.arrays[name] for ticket in tickets]
            if name in self._listed:
                batch[name] = parts
                continue
            ragged = self._ragged.get(name)
            if ragged is None:
                batch[name] = np.array(parts)
                continue
            axis, shape = ragged.axis - 1, list(first.shape)
            shape[axis] = max(part.shape[axis] for part in parts)
            batch[name] = np.zeros((len(parts), *shape), first.dtype)
            before = (slice(None),) * axis
            for row, part in enumerate(parts):
                batch[name][(row, *before, slice(part.shape[axis]))] = part
        return batch
