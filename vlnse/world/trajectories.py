"""Trajectory files: writing the leaderboard's format, and reading and checking what other code writes."""

import codecs
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictStr, field_validator

from vlnse.base.errors import InputError
from vlnse.base.files import check_output, first_bytes, parse, read_json, write_json
from vlnse.world.annotations import Id
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.json_stream import json_entries
from vlnse.world.metrics import score_walk, summarise
from vlnse.world.simulator import Pose, follow, start_pose
from vlnse.world.splits import Split

# The object named: as REVERIE's leaderboard calls it, and as DUET does.
_ANSWERS = ("predObjId", "pred_objid")


class _Trajectory(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    instr_id: Id
    trajectory: list[StrictStr]  # with numbers for names, three viewpoints would pass for a triple
    midstop: str | None = None  # R2R-Back
    named: Id | None = Field(None, validation_alias=AliasChoices(*_ANSWERS))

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
    return step[:1] if _has_angles(step) else step


def _has_angles(step: Any) -> bool:
    return isinstance(step, list) and len(step) == 3 and all(isinstance(n, int | float) for n in step[1:])


class Submission(NamedTuple):
    """A trajectory file whose ids, starts and edges are right."""

    split: Split  # the episodes that the file covers
    walks: dict[str, list[int]]  # the viewpoints that each episode visits, by id
    midstops: dict[str, int]  # R2R-Back: where the agent first stopped, for those that say
    named: dict[str, str | None]  # REVERIE: the object that each episode names
    form_fault: str | None  # why the leaderboard could not read it as it is written

    def metrics(self) -> dict[str, float]:
        self.split.require_goals()
        return summarise(
            [
                score_walk(
                    self.split.graphs[e.scan], e, self.walks[e.id], self.midstops.get(e.id), self.named[e.id]
                )
                for e in self.split.episodes
            ]
        )

    def write(self, path: Path) -> None:
        """In the leaderboard's format, facing as the simulator would after each move."""
        walks = []
        for episode in self.split.episodes:
            graph = self.split.graphs[episode.scan]
            start, names = start_pose(graph, episode), graph.viewpoints
            walks.append(
                [start, *follow(graph, start, [names[there] for there in self.walks[episode.id][1:]])]
            )
        named = [self.named[episode.id] for episode in self.split.episodes]
        write_trajectories(path, self.split, walks, self.midstops, named)


def write_trajectories(
    path: Path,
    split: Split,
    walks: Sequence[Sequence[Pose]],
    midstops: dict[str, int] | None = None,
    named: Sequence[str | None] = (),
) -> None:
    """`walks`, and any objects `named`, are in the order of the split's episodes."""
    entries: list[dict[str, Any]] = []
    for episode, walk, answer in zip(split.episodes, walks, named or [None] * len(walks), strict=True):
        names = split.graphs[episode.scan].viewpoints
        steps = [[names[pose.viewpoint], pose.heading, pose.elevation] for pose in walk]
        entries.append({"instr_id": episode.id, "trajectory": steps})
        if episode.midstop:
            midstop = (midstops or {}).get(episode.id)
            entries[-1]["midstop"] = None if midstop is None else names[midstop]
        if episode.seeks_object:
            # REVERIE's ids are all numbers, and its scorer wants them as such.
            is_number = answer and answer.isdecimal() and str(int(answer)) == answer
            entries[-1]["predObjId"] = int(answer) if answer and is_number else answer
    write_json(path, entries, indent=None)


def check_trajectories_output(path: Path, inputs: Sequence[Path] = ()) -> None:
    def is_ours(entry: Any) -> bool:
        return (
            isinstance(entry, dict)
            and entry.keys() - {"midstop", "predObjId"} == {"instr_id", "trajectory"}
            and isinstance(entry["trajectory"], list)
            and all(map(_has_angles, entry["trajectory"]))
        )

    def is_kind(file: Path) -> bool:
        return _is_list(file) and all(map(is_ours, json_entries(file)))

    check_output(path, "a file of trajectories in the leaderboard's format", is_kind, inputs)


def names_objects(path: Path) -> bool:
    """Whether a file of trajectories is for REVERIE."""
    start = first_bytes(path, 2**16)
    return any(f'"{name}"'.encode() in start for name in _ANSWERS)


def read_submission(path: Path, split: Split) -> Submission:
    # Whole where possible, because only Python's own reader takes the NaN that some agents log.
    entries = read_json(path) if _is_list(path) else list(json_entries(path))
    if not entries or not isinstance(entries[0], dict) or not entries[0].keys() & {"trajectory", "path"}:
        raise InputError(f'{path} holds no trajectories. It must be a list of {{"instr_id", "trajectory"}}.')
    if "instruction_id" in entries[0] and "trajectory" not in entries[0]:
        entries, fault = _from_rxr(entries, split, path), "it is in RxR's layout"
    else:
        fault = "it is not a plain JSON list" if path.is_file() and not _is_list(path) else ""
    episodes = {episode.id: episode for episode in split.episodes}
    walks: dict[str, list[int]] = {}
    midstops: dict[str, int] = {}
    named: dict[str, str | None] = {}
    for written, entry in zip(entries, parse(list[_Trajectory], entries, path), strict=True):
        source = f"{path}: episode {entry.instr_id}"
        if entry.instr_id in walks:
            raise InputError(f"{source} appears more than once. Keep one trajectory for each instr_id.")
        if (episode := episodes.get(entry.instr_id)) is None:
            raise InputError(
                f"{source} is not in split {split.name}, whose ids look like {split.episodes[0].id}. "
                "Give the --split that the trajectories were made on."
            )
        graph = split.graphs[episode.scan]
        walks[episode.id] = _walk(entry.trajectory, episode, graph, source)
        if episode.midstop and entry.midstop is not None:
            if entry.midstop not in entry.trajectory:
                raise InputError(f"{source} gives {entry.midstop} as its midstop, but never goes there.")
            midstops[episode.id] = graph.index[entry.midstop]
        named[episode.id] = entry.named
        fault = (
            fault or _form_fault(written, entry) or (_answer_fault(written) if episode.seeks_object else "")
        )
    covered = split.subset(e for e in split.episodes if e.id in walks)
    return Submission(covered, walks, midstops, named, fault or None)


def score_trajectories(path: Path, split: Split) -> dict[str, float]:
    """The metrics of a file, over those of the split's episodes that it covers."""
    return read_submission(path, split).metrics()


def _is_list(path: Path) -> bool:
    return first_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


class _RxrWalk(BaseModel, coerce_numbers_to_str=True):
    instruction_id: Id
    path: list[StrictStr]


def _from_rxr(entries: list[Any], split: Split, path: Path) -> list[dict[str, Any]]:
    """RxR names a walk by its instruction alone, where our ids also have the path's."""
    ids = {episode.id.removeprefix(f"{episode.path_id}_"): episode.id for episode in split.episodes}
    if len(ids) < len(split.episodes):
        raise InputError(f"{path} is in RxR's layout, and split {split.name} has no instruction_ids.")
    return [
        {"instr_id": ids.get(walk.instruction_id, walk.instruction_id), "trajectory": walk.path}
        for walk in parse(list[_RxrWalk], entries, path)
    ]


def _form_fault(written: dict[str, Any], entry: _Trajectory) -> str:
    """The leaderboard takes the first item of each step as a viewpoint."""
    steps = written["trajectory"]
    if all(isinstance(step, list) and step for step in steps):
        seen = [viewpoint for viewpoint, _ in groupby(step[0] for step in steps)]
        if seen == [viewpoint for viewpoint, _ in groupby(entry.trajectory)]:
            return ""
        return (
            f"it reads only the first item of each step, so for episode {entry.instr_id} it sees "
            f"{' -> '.join(seen)}, which is not the whole walk"
        )
    return f"episode {entry.instr_id} has steps that are not [viewpoint, heading, elevation]"


def _answer_fault(written: dict[str, Any]) -> str:
    if "predObjId" in written and isinstance(written["predObjId"], int | None):
        return ""
    return f"episode {written['instr_id']} has no predObjId that is an integer or null"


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
