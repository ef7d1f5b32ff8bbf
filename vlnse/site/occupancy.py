"""A ROS occupancy map: a YAML file and the image that it names, read by the rules of Nav2's map server.

A canvas is often far larger than its building, so no array here takes more than a byte for each pixel.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, BeforeValidator, Field
from scipy import ndimage

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.base.terminal import note
from vlnse.site.yaml_files import Position, read_yaml

MAX_CELLS = 64_000_000  # 400 m square, at 5 cm
_FINEST = 0.05  # metres. Cells of half this size or less are merged
_SAVED_AS_UNKNOWN = 205  # the grey that ROS's map savers write
_GREYER = 10  # shades by which a grey must be darker than the floor to be another thing
_PATCH = 0.5  # square metres of one flat shade, which noise and blurred edges do not make

Window: TypeAlias = tuple[slice, slice]  # rows and columns
Shades: TypeAlias = NDArray[np.uint8]


class _Settings(BaseModel):
    image: Annotated[str, Field(min_length=1)]
    resolution: Annotated[float, Field(ge=0.001, le=1)]
    origin: Position
    negate: bool
    occupied_thresh: Annotated[float, Field(ge=0, le=1)]
    free_thresh: Annotated[float, Field(ge=0, le=1)]
    mode: Annotated[Literal["trinary", "scale", "raw"], BeforeValidator(lambda v: str(v).lower())] = "trinary"


@dataclass(frozen=True)
class OccupancyMap:
    """A point on the grid is (column, row), in cells, from the corner at `origin`. Row 0 is the lowest."""

    image: Path
    free: Bools  # (rows, columns)
    occupied: Bools  # a cell that is neither is unknown
    kept_out: Bools  # those that are occupied only because a keepout mask says so
    resolution: float  # metres a cell
    origin: tuple[float, float]
    ignored_yaw: float  # of the origin. Nav2's costmaps and AMCL ignore it too

    def to_map(self, points: Doubles) -> Doubles:
        """(..., 2) on the grid to metres in the map's frame."""
        return np.asarray(points * self.resolution + self.origin)

    def to_grid(self, positions: Doubles) -> Doubles:
        return np.asarray((positions - self.origin) / self.resolution)

    def cell_at(self, x: float, y: float) -> tuple[int, int] | None:
        """The row and column of a position, unless it is off the map."""
        column, row = self.to_grid(np.array([x, y])).round(3).tolist()
        inside = 0 <= row < self.free.shape[0] and 0 <= column < self.free.shape[1]
        return (int(row), int(column)) if inside else None

    def cropped(self, window: Window) -> "OccupancyMap":
        x, y = self.to_map(np.array([window[1].start, window[0].start])).tolist()
        cells = {name: getattr(self, name)[window] for name in ("free", "occupied", "kept_out")}
        return replace(self, origin=(x, y), **cells)


class _Picture(NamedTuple):
    file: Path
    settings: _Settings
    yaw: float
    shades: Shades  # (rows, columns), from the lowest row up
    free: Bools
    occupied: Bools


def read_map(path: Path, keepout: Path | None = None) -> OccupancyMap:
    file, settings, yaw, shades, free, occupied = _read_picture(path)
    if settings.mode == "trinary":
        for grey, cells in _unknown_greys(shades, free, settings):
            note(
                f"By this map's free_thresh, Nav2 takes {np.count_nonzero(cells):,} cells of grey {grey} as "
                "free. That grey seems to stand for unknown space, so the graph keeps off them."
            )
            free &= ~cells
    merged = max(1, int(_FINEST / settings.resolution + 1e-6))
    if merged > 1:
        rows, columns = (size // merged for size in free.shape)
        free, occupied = (
            cells[: rows * merged, : columns * merged].reshape(rows, merged, columns, merged)
            for cells in (free, occupied)
        )
        free, occupied = np.asarray(free.all((1, 3))), np.asarray(occupied.any((1, 3)))
    nothing = np.zeros(free.shape, bool)
    found = OccupancyMap(file, free, occupied, nothing, settings.resolution * merged, settings.origin, yaw)
    if keepout is None:
        return found
    kept_out = _under_mask(found, _read_picture(keepout)) & free
    if not kept_out.any():
        note(f"{keepout} keeps the robot out of no free cell of {path}. Is it the mask of this map?")
    return replace(found, free=free & ~kept_out, occupied=occupied | kept_out, kept_out=kept_out)


def _under_mask(occupancy: OccupancyMap, mask: _Picture) -> Bools:
    """The map's cells that an occupied cell of the mask overlaps. A mask has a grid of its own."""
    cells = mask.occupied
    for axis, size in enumerate(occupancy.free.shape):
        metres = occupancy.origin[1 - axis] - mask.settings.origin[1 - axis]
        edges = ((metres + np.arange(size + 1) * occupancy.resolution) / mask.settings.resolution).round(3)
        first, last = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int) - 1
        padded = np.pad(cells, [(0, 0), (1, 1)] if axis else [(1, 1), (0, 0)])  # beyond the mask is free
        cells = np.zeros((), bool)
        for step in range((last - first).max(initial=0) + 1):
            cells = cells | padded.take(np.minimum(first + step, last) + 1, axis, mode="clip")
    return cells


def _read_picture(path: Path) -> _Picture:
    if path.suffix.lower() in (".pgm", ".png"):
        raise InputError(f"{path} is a map's image. Give the YAML file that was saved beside it.")
    if not isinstance(content := read_yaml(path), dict):
        raise InputError(f"{path} is empty, or not a map's YAML file, which has `image` and `resolution`.")
    settings = parse(_Settings, content, path)
    file = _find_image(path, settings.image)
    shades, opaque = _read_image(file)
    values = np.arange(256)
    if settings.mode == "raw":  # a value is a percentage, and anything above 100 is unknown
        likely, opaque = np.where(values <= 100, values / 100, np.nan), np.True_
    else:
        likely = values / 255 if settings.negate else 1 - values / 255
    is_occupied = likely >= settings.occupied_thresh
    is_free = (likely < settings.free_thresh) & ~is_occupied
    yaw = _yaw_of(content["origin"])
    return _Picture(file, settings, yaw, shades, is_free[shades] & opaque, is_occupied[shades] & opaque)


def _yaw_of(origin: Any) -> float:
    """Map savers write -nan when the mapper gives no orientation."""
    try:
        yaw = float(origin[2])
    except (LookupError, TypeError, ValueError):
        return 0.0
    return yaw if math.isfinite(yaw) else 0.0


def _find_image(map_file: Path, name: str) -> Path:
    named = map_file.parent / Path(name).expanduser()
    beside = map_file.parent / PureWindowsPath(name).name  # a saver writes the path on its own machine
    if named.is_file():
        return named
    if not beside.is_file():
        raise InputError(f"{map_file} names the image {named}, which is missing. Copy it to {beside}.")
    note(f"{map_file} names the image {named}, which is missing. Taking {beside}, which lies beside it.")
    return beside


def _read_image(path: Path) -> tuple[Shades, Bools | np.bool_]:
    """Each pixel's mean of red, green and blue, and whether it is opaque."""
    too_large = InputError(f"{path} has more than {MAX_CELLS:,} pixels. Crop it, or save it more coarsely.")
    try:
        with Image.open(path, formats=("PPM", "PNG", "BMP", "JPEG")) as image:
            if image.width * image.height > MAX_CELLS:
                raise too_large
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                return (np.asarray(image) >> 8).astype(np.uint8)[::-1], np.True_
            opaque = np.True_
            if image.has_transparency_data:
                opaque = np.asarray(image.convert("RGBA").getchannel("A"))[::-1] == 255
                image.info.pop("transparency", None)
            grey = image if image.mode == "L" else image.convert("RGB").convert("L", (1 / 3, 1 / 3, 1 / 3, 0))
            return np.asarray(grey)[::-1], opaque
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path} is cut off, damaged, or not a PGM or PNG image: {error}. Save or copy the map again."
        ) from None


def _unknown_greys(shades: Shades, free: Bools, settings: _Settings) -> list[tuple[int, Bools]]:
    """Greys that stand for unknown space, though they are light enough to read as free, and their cells.

    One is the map savers'. People paint with others, which show as flat patches, darker than the floor.
    """
    light = 255 - shades if settings.negate else shades
    patch = _PATCH / settings.resolution**2
    counts = _histogram(light, free)
    greys = {_SAVED_AS_UNKNOWN: 0} if counts[_SAVED_AS_UNKNOWN] else {}  # each with its spread
    white = int(np.flatnonzero(counts >= patch).max(initial=0))
    darker = [each for each in range(white - _GREYER + 1) if counts[each] >= patch and each not in greys]
    rim = np.concatenate([light[0], light[-1], light[:, 0], light[:, -1]])
    if darker and np.median(rim) <= white - _GREYER:  # on a white page, a grey is the colour of a floor
        flat = _histogram(light, ndimage.morphological_gradient(light, 5) <= _GREYER // 2)
        for grey in sorted(darker, key=lambda each: -flat[each]):
            if flat[grey] >= patch and all(abs(grey - other) > spread for other, spread in greys.items()):
                greys[grey] = _GREYER // 2  # for a JPEG's noise
    return [
        (255 - grey if settings.negate else grey, free & (light >= grey - spread) & (light <= grey + spread))
        for grey, spread in greys.items()
    ]


def _histogram(shades: Shades, where: Bools) -> NDArray[np.int64]:
    return np.array(Image.fromarray(shades).histogram(Image.fromarray(where)))
