"""Episodes as training takes them, in an order that depends only on the seed and the iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vlnse.arrays import Ints
from vlnse.errors import InputError
from vlnse.text import Tokenizer
from vlnse.training.guidance import Guide, guide_of
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.splits import Split


@dataclass(frozen=True, slots=True)
class Task:
    episode: Episode
    graph: Graph
    path: Sequence[int]  # the annotated viewpoints
    tokens: Ints  # (L,)
    guide: Guide | None


class TaskStream:
    """An endless sequence of shuffled passes over a split. Resuming needs only a position in it."""

    def __init__(
        self, split: Split, tokenizer: Tokenizer, max_tokens: int, guided: bool, seed: Sequence[int]
    ):
        self.split, self.tokenizer, self.max_tokens = split, tokenizer, max_tokens
        self.guided, self.seed = guided, seed
        # R2R's 14,000 tasks are all kept; augmented data's million are not.
        self._task = lru_cache(50_000)(self._make_task)
        self._order = lru_cache(2)(self._shuffle)
        marks = tokenizer.encode("", max_tokens).ids.tolist()
        for ids in (episode.token_ids for episode in split.episodes if episode.token_ids):
            if ids[0] != marks[0] or max(ids) >= tokenizer.size:
                raise InputError(
                    f"{split.name} holds token ids without text, and they are not from this model's vocabulary. "
                    "For BERT's ids, train with --set vocab=google-bert/bert-base-uncased."
                )

    def take(self, start: int, count: int) -> list[Task]:
        places = (divmod(position, len(self.split.episodes)) for position in range(start, start + count))
        return [self._task(int(self._order(epoch)[place])) for epoch, place in places]

    def _shuffle(self, epoch: int) -> Ints:
        return np.random.default_rng([*self.seed, epoch]).permutation(len(self.split.episodes))

    def _make_task(self, index: int) -> Task:
        episode = self.split.episodes[index]
        graph = self.split.graphs[episode.scan]
        path = [graph.index[viewpoint] for viewpoint in episode.path]
        if ids := episode.token_ids:
            return Task(episode, graph, path, np.array([*ids[:-1][: self.max_tokens - 1], ids[-1]]), None)
        tokens = self.tokenizer.encode(episode.instruction, self.max_tokens)
        return Task(episode, graph, path, tokens.ids, guide_of(episode, tokens) if self.guided else None)
