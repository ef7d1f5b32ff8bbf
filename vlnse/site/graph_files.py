"""A site's graph on disk. It is a connectivity file like Matterport3D's, with two more keys in an entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat

from vlnse.base.arrays import Bools
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import parse, read_json
from vlnse.world.graph import graph_file

CAMERA_HEIGHT = 1.5  # metres. The same for every waypoint, so all edges are level


@dataclass(frozen=True)
class Waypoint:
    id: str
    x: float  # metres, in the map's frame
    y: float
    name: str | None = None
    included: bool = True  # one that is left out stays in the file, so that no other takes its id


class _Entry(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    pose: Annotated[list[FiniteFloat], Field(min_length=16, max_length=16)]
    name: str | None = None
    included: bool = True
    robot_radius: PositiveFloat | None = None


def connectivity(waypoints: Sequence[Waypoint], joined: Bools, **extra: float) -> list[dict[str, Any]]:
    return [
        {
            "image_id": each.id,
            "pose": [1, 0, 0, each.x, 0, 1, 0, each.y, 0, 0, 1, CAMERA_HEIGHT, 0, 0, 0, 1],
            "included": each.included,
            "unobstructed": edges,
        }
        | ({"name": each.name} if each.name else {})
        | extra
        for each, edges in zip(waypoints, joined.tolist(), strict=True)
    ]


def read_waypoints(site: Path, scan: str) -> list[Waypoint]:
    entries = _entries(graph_file(site, scan))
    return [Waypoint(each.image_id, each.pose[3], each.pose[7], each.name, each.included) for each in entries]


def read_radius(site: Path, scan: str) -> float | None:
    """That of the robot for which the edges are clear."""
    return next((entry.robot_radius for entry in _entries(graph_file(site, scan))), None)


def _entries(path: Path) -> list[_Entry]:
    return parse(list[_Entry], read_json(path), path)


def only_scan(site: Path) -> str | None:
    """The name of the folder's building, if it has a graph yet."""
    scans = [
        path.name.removesuffix("_connectivity.json") for path in site.glob("connectivity/*_connectivity.json")
    ]
    if len(scans) > 1:
        raise InputError(f"{site} has the graphs of {some_of(scans)}. Give each site a folder of its own.")
    return scans[0] if scans else None
