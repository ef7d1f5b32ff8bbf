"""Episodes as training takes them, in an order that depends only on the seed and the iteration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.base.errors import InputError
from vlnse.models.registry import architecture
from vlnse.training.config import TrainConfig
from vlnse.training.course import Course
from vlnse.training.guidance import Guide, guide_of
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.splits import Split
from vlnse.world.text import Tokenizer, cut


@dataclass(frozen=True, slots=True)
class Task:
    episode: Episode
    graph: Graph
    path: Sequence[int]  # the annotated viewpoints
    tokens: Ints  # (L,)
    guide: Guide | None
    course: Course


class TaskStream:
    """An endless sequence of shuffled passes over a split. Resuming needs only a position in it."""

    def __init__(self, split: Split, tokenizer: Tokenizer, config: TrainConfig, guided: bool, number: int):
        self.split, self.tokenizer, self.config, self.guided = split, tokenizer, config, guided
        self.seed, self.max_tokens = [config.seed, number], config.model["max_tokens"]
        self._closed = architecture(config.arch).closes_cut_text
        # R2R's 14,000 tasks are all kept; augmented data's million are not.
        self._task = lru_cache(50_000)(self._make_task)
        self._order = lru_cache(2)(self._shuffle)
        self._lengths = np.array([len(e.token_ids or e.instruction.split()) for e in split.episodes])
        marks = tokenizer.encode("", self.max_tokens).ids.tolist()
        for ids in (episode.token_ids for episode in split.episodes if episode.token_ids):
            if ids[0] != marks[0] or max(ids) >= tokenizer.size:
                raise InputError(
                    f"{split.name} holds token ids without text, and not from this model's vocabulary. "
                    "For BERT's ids, train with --set vocab=google-bert/bert-base-uncased."
                )

    def batch(self, turn: int, count: int) -> list[Task]:
        """Batches are drawn `length_pool` at a time and dealt by length, which spares padding."""
        pooled = self.config.length_pool
        pool, place = divmod(turn, pooled)
        positions = np.arange(pool * pooled * count, (pool + 1) * pooled * count)
        epochs, places = np.divmod(positions, len(self.split.episodes))
        drawn = np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])
        dealt = np.argsort(self._lengths[drawn], kind="stable").reshape(pooled, count)
        chosen = dealt[np.random.default_rng([*self.seed, 1, pool]).permutation(pooled)[place]]
        return [self._task(index) for index in drawn[np.sort(chosen)].tolist()]

    def retold(self, task: Task, text: str) -> Task:
        """With another instruction, unless that is empty."""
        tokens = self.tokenizer.encode(text, self.max_tokens, self._closed).ids
        episode = replace(task.episode, instruction=text)
        return replace(task, episode=episode, tokens=tokens, guide=None) if text else task

    def _shuffle(self, epoch: int) -> Ints:
        return np.random.default_rng([*self.seed, 0, epoch]).permutation(len(self.split.episodes))

    def _make_task(self, index: int) -> Task:
        episode = self.split.episodes[index]
        graph = self.split.graphs[episode.scan]
        path = [graph.index[viewpoint] for viewpoint in episode.path]
        course = Course(graph, path, self.config.follow_detours)
        if ids := episode.token_ids:
            return Task(episode, graph, path, np.array(cut(ids, self.max_tokens, self._closed)), None, course)
        tokens = self.tokenizer.encode(episode.instruction, self.max_tokens, self._closed)
        guide = guide_of(episode, tokens) if self.guided else None
        return Task(episode, graph, path, tokens.ids, guide, course)
