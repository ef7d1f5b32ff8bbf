"""The order in which training meets a split's episodes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.world.episodes import Episode


class Deck:
    """An endless sequence of shuffled passes. Resuming needs only a position in it."""

    def __init__(self, episodes: Sequence[Episode], length_pool: int, seed: Sequence[int]):
        self._lengths = np.array([len(each.token_ids or each.instruction.split()) for each in episodes])
        self._pooled, self.seed, self._order = length_pool, seed, lru_cache(2)(self._shuffle)

    def batch(self, turn: int, count: int) -> list[int]:
        """Batches are drawn `length_pool` at a time and dealt by length, which spares padding."""
        pooled = self._pooled
        pool, place = divmod(turn, pooled)
        positions = np.arange(pool * pooled * count, (pool + 1) * pooled * count)
        epochs, places = np.divmod(positions, len(self._lengths))
        drawn = np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])
        dealt = np.argsort(self._lengths[drawn], kind="stable").reshape(pooled, count)
        chosen = dealt[np.random.default_rng([*self.seed, 1, pool]).permutation(pooled)[place]]
        indices: list[int] = drawn[np.sort(chosen)].tolist()
        return indices

    def _shuffle(self, epoch: int) -> Ints:
        return np.random.default_rng([*self.seed, 0, epoch]).permutation(len(self._lengths))
