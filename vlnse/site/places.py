"""places.yaml, where the user names, moves, adds and removes waypoints. We write it only once."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from vlnse.base.files import Record, check_version, parse
from vlnse.site.yaml_files import Position, read_yaml
from vlnse.world.layout import places_file

VERSION = 1
TEMPLATE = f"""\
# Your changes to the graph. Edit this file, and run `vlnse site map` again.
# Ids are on graph.png. Positions are [x, y] in metres, in the map's frame, as on its axes.
version: {VERSION}

# What instructions call a waypoint. Several may share a name, and one may have several.
name:
#  w12: kitchen
#  w20: [entrance, exit]

# Waypoints that should stand elsewhere.
move:
#  w7: [3.5, 1.0]

# New waypoints, by name.
add:
#  charging station: [1.0, 2.0]

# Waypoints to leave out. No edge then passes within half a metre, so removing one in a door closes it.
# A pair of waypoints takes out only the edge between them.
remove:
#  - w31
#  - [w7, w8]
"""

_Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"\w", max_length=60)]
_Names = Annotated[list[_Name], BeforeValidator(lambda names: names if isinstance(names, list) else [names])]
_IdOrEdge = Annotated[  # one id, or two
    tuple[str, ...],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda ids: ids if isinstance(ids, list) else [ids]),
]


class Places(Record):
    version: int = Field(VERSION, ge=1)
    name: dict[str, _Names] = {}  # by id
    move: dict[str, Position] = {}  # by id
    add: dict[_Name, Position] = {}
    remove: list[_IdOrEdge] = []

    @property
    def removed_waypoints(self) -> set[str]:
        return {each[0] for each in self.remove if len(each) == 1}

    @property
    def removed_edges(self) -> list[tuple[str, ...]]:
        return [each for each in self.remove if len(each) == 2]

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
    """A name as it can stand in a file's name. Marks stay, since many scripts write vowels with them."""
    letters = unicodedata.normalize("NFC", name.lower())
    kept = (each if each == "_" or unicodedata.category(each)[0] in "LMN" else "-" for each in letters)
    return re.sub("-+", "-", "".join(kept)).strip("-")
