"""A site's graph on disk. It is a connectivity file like Matterport3D's, with a few more keys in an entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat

from vlnse.base.arrays import Bools
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import check_version, parse, read_json
from vlnse.world.graph import graph_file

VERSION = 2  # version 1 has no number, and is turned by the yaw of its map's origin
CAMERA_HEIGHT = 1.5  # metres. The same for every waypoint, so all edges are level


@dataclass(frozen=True)
class Waypoint:
    id: str
    x: float  # metres, in the map's frame
    y: float
    names: tuple[str, ...] = ()
    included: bool = True  # one that is left out stays in the file, so that no other takes its id

    @property
    def label(self) -> str:
        return f"{self.names[0] if self.names else self.id} at [{self.x:g}, {self.y:g}]"


class Recipe(NamedTuple):
    """What a graph was made with. The next run keeps it."""

    version: int = VERSION
    robot_radius: float | None = None
    keepout: str | None = None  # the mask's YAML file, from the site's folder


class _Entry(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    pose: Annotated[list[FiniteFloat], Field(min_length=16, max_length=16)]
    name: str | None = None
    other_names: list[str] = []
    included: bool = True
    version: int = 1
    robot_radius: PositiveFloat | None = None
    keepout: str | None = None


def connectivity(waypoints: Sequence[Waypoint], joined: Bools, **recipe: Any) -> list[dict[str, Any]]:
    return [
        {
            "image_id": each.id,
            "pose": [1, 0, 0, each.x, 0, 1, 0, each.y, 0, 0, 1, CAMERA_HEIGHT, 0, 0, 0, 1],
            "included": each.included,
            "unobstructed": edges,
        }
        | ({"name": each.names[0]} if each.names else {})
        | ({"other_names": each.names[1:]} if each.names[1:] else {})
        | {key: value for key, value in recipe.items() if value is not None}
        for each, edges in zip(waypoints, joined.tolist(), strict=True)
    ]


def read_graph(site: Path, scan: str) -> tuple[list[Waypoint], Recipe]:
    content = read_json(path := graph_file(site, scan))
    if isinstance(content, list) and content:
        check_version(content[0], VERSION, path)
    entries = parse(list[_Entry], content, path)
    waypoints = [
        Waypoint(
            each.image_id,
            each.pose[3],
            each.pose[7],
            (each.name, *each.other_names) if each.name else (),
            each.included,
        )
        for each in entries
    ]
    recipes = (Recipe(each.version, each.robot_radius, each.keepout) for each in entries)
    return waypoints, next(recipes, Recipe())


def only_scan(site: Path) -> str | None:
    """The name of the folder's building, if it has a graph yet."""
    scans = [
        path.name.removesuffix("_connectivity.json") for path in site.glob("connectivity/*_connectivity.json")
    ]
    if len(scans) > 1:
        raise InputError(f"{site} has the graphs of {some_of(scans)}. Give each site a folder of its own.")
    return scans[0] if scans else None
