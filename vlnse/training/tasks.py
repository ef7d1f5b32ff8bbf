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
from vlnse.training.deck import Deck
from vlnse.training.guidance import Guide, guide_of
from vlnse.training.symmetry import AS_IT_IS, Symmetry, draw_symmetry, mirrored_words
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.metrics import goals_of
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
    symmetry: Symmetry = AS_IT_IS  # of all that it sees. The instruction already follows it


class TaskStream:
    def __init__(self, split: Split, tokenizer: Tokenizer, config: TrainConfig, guided: bool, number: int):
        self.split, self.tokenizer, self.config, self.guided = split, tokenizer, config, guided
        self.max_tokens = config.model["max_tokens"]
        self._closed = architecture(config.arch).closes_cut_text
        # R2R's 14,000 tasks are all kept, with their mirror images; augmented data's million are not.
        self._task = lru_cache(50_000)(self._make_task)
        self._deck = Deck(split.episodes, config.length_pool, [config.seed, number])
        marks = tokenizer.encode("", self.max_tokens).ids.tolist()
        for ids in (episode.token_ids for episode in split.episodes if episode.token_ids):
            if ids[0] != marks[0] or max(ids) >= tokenizer.size:
                raise InputError(
                    f"{split.name} holds token ids without text, and not from this model's vocabulary. "
                    "For BERT's ids, train with --set vocab=google-bert/bert-base-uncased."
                )

    def batch(self, turn: int, count: int) -> list[Task]:
        tasks = self._dealt(turn, count)
        if not self.split.seeks_objects:
            return tasks
        random = np.random.default_rng([*self._deck.seed, 3, turn])
        return [_towards_any_goal(task, random) for task in tasks]

    def _dealt(self, turn: int, count: int) -> list[Task]:
        indices = self._deck.batch(turn, count)
        if not self.config.symmetry or self.split.of_site:  # a site's real layout is worth learning
            return [self._task(index, False) for index in indices]
        random = np.random.default_rng([*self._deck.seed, 2, turn])
        drawn = [draw_symmetry(self.split.episodes[index].instruction, random) for index in indices]
        return [
            replace(self._task(index, own.mirrored), symmetry=own)
            for index, own in zip(indices, drawn, strict=True)
        ]

    def retold(self, task: Task, text: str) -> Task:
        """With another instruction for the building as it is, unless that is empty."""
        tokens = self.tokenizer.encode(text, self.max_tokens, self._closed).ids
        episode = replace(task.episode, instruction=text)
        return replace(task, episode=episode, tokens=tokens, guide=None, symmetry=AS_IT_IS) if text else task

    def _make_task(self, index: int, mirrored: bool) -> Task:
        episode = mirrored_words(self.split.episodes[index]) if mirrored else self.split.episodes[index]
        graph = self.split.graphs[episode.scan]
        path = [graph.index[viewpoint] for viewpoint in episode.path]
        course = Course(graph, path, self.config.follow_detours)
        if ids := episode.token_ids:
            return Task(episode, graph, path, np.array(cut(ids, self.max_tokens, self._closed)), None, course)
        tokens = self.tokenizer.encode(episode.instruction, self.max_tokens, self._closed)
        guide = guide_of(episode, tokens) if self.guided else None
        return Task(episode, graph, path, tokens.ids, guide, course)


def _towards_any_goal(task: Task, random: np.random.Generator) -> Task:
    """A REVERIE episode may end wherever its object is in view. Its path becomes the shortest to one goal."""
    graph, start = task.graph, task.path[0]
    goals = [each for each in goals_of(graph, task.episode) if np.isfinite(graph.distances[start, each])]
    if not goals or not (path := graph.shortest_path(start, goals[random.integers(len(goals))])):
        return task
    episode = replace(task.episode, path=tuple(graph.viewpoints[each] for each in path))
    return replace(task, episode=episode, path=path, course=Course(graph, path, follow_detours=False))
