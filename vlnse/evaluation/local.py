"""Walk a split's episodes under an ensemble's votes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.ensemble.engine import Ensemble, EpisodeState, Instruction, Outcome
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.graph import Graph
from vlnse.world.metrics import Scores, score_walk, summarise
from vlnse.world.simulator import Pose, Simulator
from vlnse.world.splits import Split

BATCH = 64  # episodes that step together
START_TOKENS = 1024  # tokens encoded together; more would only fall out of the cache


@dataclass(frozen=True)
class Evaluation:
    split: Split
    walks: list[list[Pose]]  # in the split's order
    truncated: int  # how many instructions were cut

    def scores(self) -> list[Scores]:
        self.split.require_goals()
        return [
            score_walk(self.split.graphs[episode.scan], episode, [pose.viewpoint for pose in walk])
            for episode, walk in zip(self.split.episodes, self.walks, strict=True)
        ]

    def metrics(self) -> dict[str, float]:
        return summarise(self.scores())


def instruction_text(episode: Episode) -> str:
    if not episode.instruction:
        raise InputError(f"Episode {episode.id} has token ids but no text. Such files are only for training.")
    return episode.instruction


def choose(scores: Floats, graph: Graph, walk: Sequence[Pose], no_revisit: bool = False) -> int | None:
    """The candidate to move to, or None for STOP."""
    if no_revisit:
        visited = np.isin(graph.neighbours[walk[-1].viewpoint].viewpoints, [pose.viewpoint for pose in walk])
        scores = np.where(np.append(visited, False), -np.inf, scores)
    best = int(scores.argmax())
    return None if best == len(scores) - 1 else best


def follow(world: Simulator, row: int, scores: Floats, max_moves: int, no_revisit: bool) -> bool:
    """Act on one step's scores, and say whether the episode goes on."""
    candidate = choose(scores, world.graphs[row], world.walks[row], no_revisit)
    if candidate is not None:
        world.move(row, candidate)
    return candidate is not None and len(world.walks[row]) <= max_moves


def evaluate(
    ensemble: Ensemble,
    split: Split,
    features: ViewFeatures,
    *,
    no_revisit: bool = False,
    advance: Callable[[int], None] = lambda count: None,
    on_step: Callable[[int, Outcome], None] = lambda row, outcome: None,
) -> Evaluation:
    """`advance` hears of finished episodes, and `on_step` of every step, by the episode's place."""
    check_features(ensemble.spec.features, features, split)
    world = Simulator(split.graphs, features, split.episodes)
    instructions = [ensemble.tokenize(instruction_text(episode), truncate=True) for episode in split.episodes]
    # Like lengths share batches, which spares padding. New episodes take the places of finished ones.
    waiting = sorted(range(len(instructions)), key=lambda row: instructions[row].length)
    live: dict[int, EpisodeState] = {}
    while waiting or live:
        while waiting and len(live) <= BATCH * 3 // 4:
            rows = _take(waiting, instructions, BATCH - len(live))
            live.update(zip(rows, ensemble.start([instructions[row] for row in rows]), strict=True))
        rows = list(live)
        for row, outcome in zip(rows, ensemble.step(list(live.values()), world.observe(rows)), strict=True):
            if not outcome.finite:
                raise InputError(
                    f"Episode {split.episodes[row].id} got scores that are not finite. "
                    "Check the features for very large values, and the members for diverged training."
                )
            on_step(row, outcome)
            live[row] = outcome.state
            if not follow(world, row, outcome.scores, ensemble.spec.max_moves, no_revisit):
                del live[row]
        advance(len(rows) - len(live))
    return Evaluation(split, world.walks, sum(instruction.truncated for instruction in instructions))


def _take(waiting: list[int], instructions: Sequence[Instruction], room: int) -> list[int]:
    count = min(room, len(waiting), max(1, START_TOKENS // instructions[waiting[-1]].length))
    return [waiting.pop() for _ in range(count)]
