"""A site's floor on disk, so that later commands need neither the map nor the work of reading it."""

import os
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output, check_version, key_of
from vlnse.site.places import read_places
from vlnse.understanding.layout import FloorPlan

VERSION = 1


class StoredFloor(NamedTuple):
    plan: FloorPlan
    map_file: Path
    is_current: bool  # False once places.yaml has been edited


def floor_file(site: Path) -> Path:
    return site / "floor.npz"


def check_floor_output(site: Path) -> None:
    check_output(floor_file(site), "a site's floor", lambda path: _read(path))


def write_floor(site: Path, plan: FloorPlan, map_file: Path) -> None:
    source, places = os.path.relpath(map_file.resolve(), site.resolve()), _places_key(site)
    with atomic(floor_file(site)) as draft:
        np.savez_compressed(draft, version=VERSION, map_file=source, places=places, **plan._asdict())


def read_floor(site: Path) -> StoredFloor:
    if not (path := floor_file(site)).exists():
        raise InputError(
            f"{site} has no {path.name}. Run `vlnse site map MAP.yaml --out {site}`, which keeps any ids."
        )
    plan, map_file, places = _read(path)
    return StoredFloor(plan, site / map_file, places == _places_key(site))


def _read(path: Path) -> tuple[FloorPlan, str, str]:
    try:
        with np.load(path) as stored:
            check_version({"version": stored["version"].item()}, VERSION, path)
            plan = FloorPlan(*(stored[name] for name in FloorPlan._fields))
            return (
                plan._replace(resolution=float(plan.resolution)),
                str(stored["map_file"]),
                str(stored["places"]),
            )
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Delete it, and run `vlnse site map` again.") from None


def _places_key(site: Path) -> str:
    return key_of(read_places(site).model_dump())
