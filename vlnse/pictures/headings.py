"""Which way a photo faces. A small JSON file beside it says so: door.json or door.jpg.json for door.jpg."""

import math
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, FiniteFloat, model_validator

from vlnse.base.arrays import Ints
from vlnse.base.errors import InputError
from vlnse.base.files import check_version, parse, read_json
from vlnse.world.observation import VIEW_ANGLE, VIEW_HEADINGS

VERSION = 1


def _in_radians(angle: float) -> float:
    if abs(angle) > 4 * math.pi:
        raise ValueError(f"{angle:g} is probably in degrees. Give it in radians.")
    return angle


_Angle = Annotated[FiniteFloat, AfterValidator(_in_radians)]


class _Facing(BaseModel):
    """Of the picture's centre column, in the map's frame. Other keys are ignored."""

    heading: _Angle | None = None  # clockwise from +y
    yaw: _Angle | None = None  # ROS's: anticlockwise from +x

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.heading is None) == (self.yaw is None):
            raise ValueError('needs either "yaw", anticlockwise from +x, or "heading", clockwise from +y')
        return self


def heading_file(photo: Path) -> Path:
    """exiftool and photo services keep the photo's own suffix in the name."""
    short, long = photo.with_suffix(".json"), photo.with_name(f"{photo.name}.json")
    return long if long.is_file() and not short.is_file() else short


def read_heading(photo: Path) -> float:
    path = heading_file(photo)
    if not path.is_file():
        raise InputError(
            f"Nothing says which way {photo} faces. Write {path.name} beside it, such as "
            '{"yaw": 1.57} in ROS\'s radians, or {"heading": 0} if its middle faces the map\'s +y.'
        )
    check_version(content := read_json(path), VERSION, path)
    facing = parse(_Facing, content, path)
    return math.pi / 2 - facing.yaw if facing.yaw is not None else facing.heading or 0.0


def photos_of_views(headings: list[float], ring: Path) -> Ints:
    """(36,): for each view, the photo of a ring that faces most nearly its way."""
    gaps = np.abs((VIEW_HEADINGS[:, None] - headings + np.pi) % (2 * np.pi) - np.pi)
    if gaps.min(1).max() > VIEW_ANGLE + 1e-3:
        worst = np.degrees(VIEW_HEADINGS[gaps.min(1).argmax()])
        raise InputError(
            f"{ring} has no photo within 30 degrees of heading {worst:.0f}, "
            "clockwise from +y. A ring must go all the way round, best in twelve steps."
        )
    return np.asarray(gaps.argmin(1), np.int64)
