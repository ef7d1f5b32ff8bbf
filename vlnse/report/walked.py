"""One agent's walks of a split, scored."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble.action_space import Decision
from vlnse.ensemble.engine import Ensemble, Outcome
from vlnse.evaluation.local import evaluate
from vlnse.evaluation.walks import Evaluation
from vlnse.world.features import ViewFeatures
from vlnse.world.metrics import summarise
from vlnse.world.splits import Split

Watcher: TypeAlias = Callable[[int, Outcome, Decision], None]  # hears of every step, by the episode's place


class Walked:
    def __init__(self, name: str, evaluation: Evaluation, moves: Ints):
        self.name, self.evaluation, self.scores = name, evaluation, evaluation.scores()
        self.moves = moves  # by episode. A walk's length does not tell them, as a move may have several hops
        self.metrics = summarise(self.scores)
        self.succeeded = np.array([each.sr for each in self.scores], bool)


def walk_split(
    name: str,
    engine: Ensemble,
    split: Split,
    features: ViewFeatures,
    advance: Callable[[int], None],
    watch: Watcher | None,
) -> Walked:
    moves, max_moves = np.zeros(len(split.episodes), np.int64), engine.spec.max_moves

    def on_step(place: int, outcome: Outcome) -> None:
        decision = outcome.decide(max_moves)
        moves[place] += not decision.stop
        if watch:
            watch(place, outcome, decision)

    return Walked(name, evaluate(engine, split, features, advance=advance, on_step=on_step), moves)
