"""Trajectory files: writing the leaderboard's format, and reading and checking what other code writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, StrictStr, field_validator

from vlnse.base.errors import InputError
from vlnse.base.files import parse, read_json, write_json
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.metrics import score_walk, summarise
from vlnse.world.simulator import Pose
from vlnse.world.splits import Split


class _Trajectory(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    instr_id: str
    trajectory: list[StrictStr]  # with numbers for names, three viewpoints would pass for a triple

    @field_validator("trajectory", mode="before")
    @classmethod
    def _flatten(cls, steps: Any) -> Any:
        if not isinstance(steps, list):
            return steps
        return [viewpoint for step in steps for viewpoint in _viewpoints(step)]


def _viewpoints(step: Any) -> list[Any]:
    """A step is [viewpoint, heading, elevation], a list of viewpoints, or one viewpoint."""
    if not isinstance(step, list):
        return [step]
    has_angles = len(step) == 3 and all(isinstance(angle, int | float) for angle in step[1:])
    return step[:1] if has_angles else step


def write_trajectories(path: Path, split: Split, walks: Sequence[Sequence[Pose]]) -> None:
    """`walks` are in the order of the split's episodes."""
    entries = []
    for episode, walk in zip(split.episodes, walks, strict=True):
        names = split.graphs[episode.scan].viewpoints
        steps = [[names[pose.viewpoint], pose.heading, pose.elevation] for pose in walk]
        entries.append({"instr_id": episode.id, "trajectory": steps})
    write_json(path, entries, indent=None)


def read_walks(path: Path, split: Split) -> dict[str, list[int]]:
    """The viewpoints that each episode of a file visits, by id. Refuses what the leaderboard refuses."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise InputError(f'{path} holds no trajectories. It must be a list of {{"instr_id", "trajectory"}}.')
    episodes = {episode.id: episode for episode in split.episodes}
    walks: dict[str, list[int]] = {}
    for entry in parse(list[_Trajectory], entries, path):
        source = f"{path}: episode {entry.instr_id}"
        if entry.instr_id in walks:
            raise InputError(f"{source} appears more than once. Keep one trajectory for each instr_id.")
        if (episode := episodes.get(entry.instr_id)) is None:
            raise InputError(
                f"{source} is not in split {split.name}, whose ids look like {split.episodes[0].id}. "
                "Give the --split that the trajectories were made on."
            )
        walks[episode.id] = _walk(entry.trajectory, episode, split.graphs[episode.scan], source)
    return walks


def score_trajectories(path: Path, split: Split) -> dict[str, float]:
    """The metrics of a file, over those of the split's episodes that it covers."""
    split.require_goals()
    walks = read_walks(path, split)
    return summarise(
        [score_walk(split.graphs[e.scan], e, walks[e.id]) for e in split.episodes if e.id in walks]
    )


def _walk(viewpoints: list[str], episode: Episode, graph: Graph, source: str) -> list[int]:
    if not viewpoints or viewpoints[0] != episode.path[0]:
        fault = f"starts at {viewpoints[0]}" if viewpoints else "has an empty trajectory"
        raise InputError(f"{source} {fault}. Its first entry must be the episode's start, {episode.path[0]}.")
    walk = [graph.index[viewpoints[0]]]
    for viewpoint in viewpoints[1:]:
        if (there := graph.index.get(viewpoint)) is None:
            raise InputError(
                f"{source} visits {viewpoint}, which is not a viewpoint of building {graph.scan}. "
                "Check that --data has the graphs that the agent walked on."
            )
        if there == walk[-1]:
            continue
        if not graph.joined[walk[-1], there]:
            raise InputError(
                f"{source} jumps from {graph.viewpoints[walk[-1]]} to {viewpoint}, which no edge joins. "
                "Record every viewpoint on the way."
            )
        walk.append(there)
    return walk
