"""places.yaml, where the user names, moves, adds and removes waypoints. We write it only once."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, StringConstraints, model_validator

from vlnse.base.files import Record, check_version, parse
from vlnse.site.yaml_files import read_yaml
from vlnse.world.layout import places_file

VERSION = 1
TEMPLATE = f"""\
# Your changes to the graph. Edit this file, and run `vlnse site map` again.
# Ids are on graph.png. Positions are [x, y] in metres, in the map's frame, as on its axes.
version: {VERSION}

# What instructions call a waypoint. Several may share a name.
name:
#  w12: kitchen

# Waypoints that should stand elsewhere.
move:
#  w7: [3.5, 1.0]

# New waypoints, by name.
add:
#  charging station: [1.0, 2.0]

# Waypoints to leave out. No edge then passes within half a metre, so removing one in a door closes it.
remove:
#  - w31
"""

_Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"\w", max_length=60)]
_Position = tuple[FiniteFloat, FiniteFloat]


class Places(Record):
    version: int = Field(VERSION, ge=1)
    name: dict[str, _Name] = {}  # by id
    move: dict[str, _Position] = {}  # by id
    add: dict[_Name, _Position] = {}
    remove: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _without_empty_parts(cls, value: Any) -> Any:
        return {key: part for key, part in value.items() if part} if isinstance(value, dict) else value


def read_places(site: Path) -> Places:
    path = places_file(site)
    content = read_yaml(path) if path.exists() else None
    if isinstance(content, dict) and str(content.get("version")).isdecimal():
        check_version({"version": int(content["version"])}, VERSION, path)
    return parse(Places, content or {}, path)


def id_for(name: str) -> str:
    """A name as it can stand in a file's name."""
    return re.sub(r"\W+", "-", name.lower()).strip("-")
