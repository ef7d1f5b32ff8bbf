"""What a bundle holds for planning, if it was exported with --plan: buildings, and any speaker and fit.

These are only more files under the manifest's checksums, so a release that cannot plan still serves it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.base.files import Record, check_version, parse, read_json, read_text, write_json
from vlnse.bundle.loading import Bundle
from vlnse.bundle.manifest import check_unchanged
from vlnse.bundle.self_check import TOLERANCE, worst_errors
from vlnse.planning.planner import Planner
from vlnse.planning.ranking import PlanCalibration
from vlnse.planning.routes import Building
from vlnse.planning.speaker import Paths, RouteSpeaker
from vlnse.runtimes.onnx_backend import open_session
from vlnse.world.graph import Graph
from vlnse.world.text import Tokenizer

VERSION = 1
INDEX = "planning/planning.json"
SPEAKER, SPEAKER_TOKENIZER, SPEAKER_CHECK = (f"planning/speaker.{end}" for end in ("onnx", "json", "npz"))


class Index(Record):
    version: int = VERSION
    buildings: list[str]  # the nth is in building-n.npz
    calibration: PlanCalibration | None = None


@dataclass(frozen=True)
class _Panoramas:
    rows: Mapping[str, int]  # by viewpoint
    views: Floats  # (V, 36, D)
    parts: Mapping[str, Any] = field(default_factory=dict)  # a bundle stores none

    def panorama(self, scan: str, viewpoint: str) -> Floats:
        views: Floats = self.views[self.rows[viewpoint]]
        return views


def write_planning(bundle: Path, buildings: Sequence[Building], calibration: PlanCalibration | None) -> None:
    """With each graph's shortest paths, which take scipy to find."""
    (bundle / INDEX).parent.mkdir(exist_ok=True)
    for number, (graph, features) in enumerate(buildings):
        np.savez(
            _building_file(bundle, number),
            viewpoints=graph.viewpoints,
            positions=graph.positions,
            joined=graph.joined,
            distances=graph.distances,
            predecessors=graph.predecessors,
            views=np.stack([features.panorama(graph.scan, name) for name in graph.viewpoints]),
        )
    index = Index(buildings=[each.graph.scan for each in buildings], calibration=calibration)
    write_json(bundle / INDEX, index.model_dump())


def open_planner(bundle: Bundle) -> Planner:
    """Any bundle gives one, which can plan in the caller's buildings."""
    speaker = None
    if SPEAKER in bundle.manifest.files:
        speaker = open_speaker(bundle.path)
        with np.load(bundle.path / SPEAKER_CHECK) as recorded:
            found = speaker.run(recorded["tokens"], Paths(*(recorded[name] for name in Paths._fields)))
            error = worst_errors([found], [recorded["log_probabilities"]]).max()
        if error > TOLERANCE:
            raise InputError(
                f"{bundle.path}: the speaker misses the scores recorded at export by {error:.2g}. "
                "Export again."
            )
    planner = Planner(bundle.ensemble, speaker, _read_index(bundle).calibration)
    check_unchanged(bundle.path, bundle.manifest)
    return planner


def open_buildings(bundle: Bundle) -> dict[str, Building]:
    buildings = {}
    for number, name in enumerate(_read_index(bundle).buildings):
        with np.load(_building_file(bundle.path, number)) as stored:
            graph = Graph(name, stored["viewpoints"].tolist(), stored["positions"], stored["joined"])
            graph.distances, graph.predecessors = stored["distances"], stored["predecessors"]
            buildings[name] = Building(graph, _Panoramas(graph.index, stored["views"]))
    check_unchanged(bundle.path, bundle.manifest)
    return buildings


def open_speaker(bundle: Path) -> RouteSpeaker:
    """On one core of the CPU, whatever runs the members. It runs once a plan, and is far smaller."""
    session = open_session(bundle / SPEAKER, "cpu", threads=1)

    def log_probabilities(tokens: Ints, paths: Paths[np.ndarray]) -> Floats:
        found: Floats = session.run(None, {"tokens": tokens, **paths._asdict()})[0]
        return found

    return RouteSpeaker(Tokenizer(read_text(bundle / SPEAKER_TOKENIZER)), log_probabilities)


def _read_index(bundle: Bundle) -> Index:
    if INDEX not in bundle.manifest.files:
        return Index(buildings=[])
    value = read_json(path := bundle.path / INDEX)
    check_version(value, VERSION, path)
    return parse(Index, value, path)


def _building_file(bundle: Path, number: int) -> Path:
    return (bundle / INDEX).with_name(f"building-{number}.npz")
