"""REVERIE's bounding boxes. Only one thing is read from them: from which viewpoints each object is seen."""

import glob
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlnse.base.errors import InputError
from vlnse.base.files import read_json

_NAMES = ("BBoxes.json", "BBox", "BBoxes", "BBoxes_v2")  # DUET's one file, and the benchmark's folders

Sightings = dict[str, list[str]]  # of one building: by an object's id, the viewpoints that see it


class Boxes:
    """Those that lie beside a file of annotations, or in the data folder."""

    def __init__(self, annotations: Path, data: Path):
        folders = (annotations.parent, data, annotations.parent.parent, data / "annotations")
        path = next((each / name for each in folders for name in _NAMES if (each / name).exists()), None)
        if path is None:
            raise InputError(
                f"{annotations} holds REVERIE episodes, which succeed where their object is in view. Put "
                "BBoxes.json beside it, or the benchmark's BBox folder, which has a file for each viewpoint."
            )
        self.path, self._buildings = path, dict[str, Sightings]()

    def viewpoints_seeing(self, scan: str, target: str) -> list[str]:
        if scan not in self._buildings:
            if self.path.is_dir():
                files = sorted(self.path.glob(f"{glob.escape(scan)}_*.json"))
                buildings = _sightings({file.stem: read_json(file) for file in files}, self.path)
            else:
                buildings = _read_whole(self.path.resolve(), self.path.stat().st_mtime_ns)
            self._buildings[scan] = buildings.get(scan, {})
        return self._buildings[scan].get(target, [])


@lru_cache(1)  # a command opens up to three splits, and the file takes half a second to read
def _read_whole(path: Path, changed: int) -> dict[str, Sightings]:
    return _sightings(read_json(path), path)


def _sightings(boxes: Any, source: Path) -> dict[str, Sightings]:
    buildings = defaultdict[str, Sightings](dict)
    try:
        for key, objects in boxes.items():
            scan, _, viewpoint = key.rpartition("_")
            # The benchmark's own files hold the viewpoint once more.
            for name, box in objects.get(viewpoint, objects).items():
                if box["visible_pos"]:
                    buildings[scan].setdefault(name, []).append(viewpoint)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{source} does not hold REVERIE's boxes: for each <scan>_<viewpoint>, its objects by id, each "
            "with a visible_pos."
        ) from None
    return buildings
