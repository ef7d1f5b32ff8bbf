"""What each waypoint's photos show. Results are kept by checksum, so nothing is encoded twice."""

import io
import math
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from vlnse.base.arrays import Doubles
from vlnse.base.files import atomic, key_of, parse, read_json
from vlnse.base.terminal import progress
from vlnse.pictures.extraction import checksums_of
from vlnse.pictures.folders import Viewpoint, find_viewpoints
from vlnse.pictures.headings import heading_file, read_heading
from vlnse.site.graph_files import read_graph
from vlnse.understanding.sights import Seen
from vlnse.world.observation import VIEW_HEADINGS

_LEVEL = slice(12, 24)  # the views of a panorama that look at the horizon
_THUMBNAIL = (240, 180)


class _Note(BaseModel):
    waypoint: tuple[float, float] | None = None  # where a survey took the photo


class Photos:
    """Those of a site's survey. There may be none."""

    def __init__(self, site: Path, scan: str) -> None:
        self.folder = site / "photos"
        self._viewpoints = find_viewpoints(self.folder, site) if any(self.folder.glob("[!.]*/[!.]*")) else []
        self.checksums = checksums_of(self._viewpoints)  # by <scan>_<waypoint>
        self._positions = {f"{scan}_{each.id}": (each.x, each.y) for each in read_graph(site, scan)[0]}

    def seen(self, source: str, work: Path, device: str) -> list[Seen]:
        files = {
            each.key: work / f"{key_of(source, self.checksums[each.key])}.npz" for each in self._viewpoints
        }
        if waiting := [each for each in self._viewpoints if not files[each.key].exists()]:
            self._encode(waiting, files, source, device)
        for stale in set(work.glob("*.npz")) - set(files.values()):
            stale.unlink()
        found = []
        for viewpoint in self._viewpoints:
            with np.load(files[viewpoint.key]) as stored:
                thumbnails = [stored[f"arr_{number}"].tobytes() for number in range(len(stored["vectors"]))]
                found.append(
                    Seen(
                        self._position(viewpoint),
                        _yaws(viewpoint),
                        stored["offsets"],
                        stored["vectors"],
                        thumbnails,
                    )
                )
        return found

    def _encode(self, waiting: list[Viewpoint], files: Mapping[str, Path], source: str, device: str) -> None:
        from vlnse.commissioning.strips import StripEncoder, strip_offsets  # torch is slow to import

        encoder, total = StripEncoder(source, device), len(files)
        with progress("Looking at the photos", total, total - len(waiting)) as advance:
            for viewpoint in waiting:
                views = viewpoint.views()
                photos = list(
                    views if viewpoint.ring is not None else islice(views, _LEVEL.start, _LEVEL.stop)
                )
                offsets = np.array(list(map(strip_offsets, photos)))
                with atomic(files[viewpoint.key]) as draft:
                    np.savez(draft, *map(_thumbnail, photos), offsets=offsets, vectors=encoder.encode(photos))
                advance(1)

    def _position(self, viewpoint: Viewpoint) -> Doubles:
        """The waypoint may have been moved since."""
        path = heading_file(viewpoint.files[0])
        taken_at = parse(_Note, read_json(path), path).waypoint if path.exists() else None
        return np.array(taken_at or self._positions[viewpoint.key])


def _yaws(viewpoint: Viewpoint) -> Doubles:
    is_ring = viewpoint.ring is not None
    return math.pi / 2 - np.array(
        list(map(read_heading, viewpoint.files)) if is_ring else VIEW_HEADINGS[_LEVEL]
    )


def _thumbnail(photo: Image.Image) -> np.ndarray:
    small = photo.copy()
    small.thumbnail(_THUMBNAIL)
    small.save(file := io.BytesIO(), "JPEG", quality=70)
    return np.frombuffer(file.getvalue(), np.uint8)
