"""What evaluation is the same in, whether the ensemble is in this process or behind a server."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output
from vlnse.ensemble.action_space import best_unvisited
from vlnse.ensemble.confidence import cut_short
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.instruction import Instruction
from vlnse.world.episodes import Episode
from vlnse.world.json_stream import json_entries
from vlnse.world.metrics import AnyScores, ObjectScores, score_walk, summarise
from vlnse.world.simulator import Pose, Simulator
from vlnse.world.splits import Split
from vlnse.world.trajectories import write_trajectories

MOST_UNFAMILIAR = 0.1  # of a split's instructions. In R2R's and RxR's English ones it is far less
_ROW = {"instr_id", "episodes", *ObjectScores._fields, "object", "confidence", "setting"}
PLANNED = {"setting": "planned"}  # goes into all JSON of plans' figures, as the label goes above their text
PLANNED_LABEL = (
    "Setting: planned in a known building, where routes are tried before the first move. "
    "Do not compare these figures with a single run's."
)


@dataclass(frozen=True)
class Evaluation:
    split: Split
    walks: list[list[Pose]]  # in the split's order
    truncated: int  # how many instructions were cut
    unfamiliar: int  # and how many a server would refuse, as the members know too few of their words
    confidences: Sequence[float | None]  # at each episode's end, or its plan's chance
    named: Sequence[str | None]  # the id of the object that each episode gave as its answer, if any
    planned: bool = False

    @property
    def setting(self) -> dict[str, str]:
        return PLANNED if self.planned else {}

    def scores(self) -> list[AnyScores]:
        self.split.require_goals()
        return [
            score_walk(
                self.split.graphs[episode.scan], episode, [pose.viewpoint for pose in walk], named=named
            )
            for episode, walk, named in zip(self.split.episodes, self.walks, self.named, strict=True)
        ]

    def metrics(self) -> dict[str, float]:
        return summarise(self.scores())

    def per_episode(self) -> list[dict[str, object]]:
        """A split without goals has no metrics."""
        episodes = self.split.episodes
        metrics = (
            [summarise([own]) for own in self.scores()] if self.split.has_goals else [{}] * len(episodes)
        )
        answers = [{"object": each} if self.split.seeks_objects else {} for each in self.named]
        return [
            {"instr_id": episode.id, **own, **answer, "confidence": confidence, **self.setting}
            for episode, own, answer, confidence in zip(
                episodes, metrics, answers, self.confidences, strict=True
            )
        ]

    def write_trajectories(self, path: Path) -> None:
        write_trajectories(path, self.split, self.walks, named=self.named)

    def write_per_episode(self, path: Path) -> None:
        with atomic(path) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in self.per_episode()))


def check_per_episode_output(path: Path, inputs: Sequence[Path]) -> None:
    def is_ours(file: Path) -> bool:
        return all(
            isinstance(row, dict) and {"instr_id", "confidence"} <= row.keys() <= _ROW
            for row in json_entries(file)
        )

    check_output(path, "a file of episodes' metrics", is_ours, inputs)


def instruction_text(episode: Episode) -> str:
    if not episode.instruction:
        raise InputError(f"Episode {episode.id} has token ids but no text. Such files are only for training.")
    return episode.instruction


def read_instructions(ensemble: Ensemble, split: Split) -> list[Instruction]:
    instructions = [ensemble.tokenize(instruction_text(episode), truncate=True) for episode in split.episodes]
    check_familiar(
        split, [(row, each.unfamiliar) for row, each in enumerate(instructions) if each.unfamiliar]
    )
    return instructions


def check_familiar(split: Split, reasons: Sequence[tuple[int, str]]) -> None:
    """`reasons` has the place of each episode that a server would refuse, and why. A few may be walked."""
    if len(reasons) > MOST_UNFAMILIAR * len(split.episodes):
        place, reason = reasons[0]
        raise InputError(
            f"The members cannot read at least {len(reasons):,} of the {len(split.episodes):,} instructions "
            f"of {split.name}. Episode {split.episodes[place].id} is one: {reason}"
        )


class Advice(Protocol):
    """The engine's decision, or the client's."""

    @property
    def stop(self) -> bool: ...
    @property
    def path(self) -> Sequence[str]: ...
    @property
    def options(self) -> Sequence[str]: ...
    @property
    def scores(self) -> Floats: ...
    @property
    def confidence(self) -> float | None: ...
    @property
    def object(self) -> str | None: ...


def final_confidence(last: Advice) -> float | None:
    """A walk may end on a move: the last that the limit allows, or one that `no_revisit` overrules."""
    return last.confidence if last.stop else cut_short(last.confidence)


def follow(world: Simulator, row: int, decision: Advice, no_revisit: bool = False) -> bool:
    """Act on a decision, and say whether the episode goes on."""
    path = decision.path
    if no_revisit and not decision.stop and path[-1] in (visited := world.visited(row)):
        path = best_unvisited(decision.options, decision.scores, visited)
    world.move(row, path)
    world.named[row] = decision.object
    return bool(path) and not decision.stop
