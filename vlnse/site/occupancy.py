"""A ROS occupancy map: a YAML file and the image that it names, read by the rules of Nav2's map server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat

from vlnse.base.arrays import Bools, Doubles, Floats
from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.base.terminal import note
from vlnse.site.yaml_files import read_yaml

MAX_CELLS = 64_000_000  # 400 m square, at 5 cm
_FINEST = 0.05  # metres. Cells of half this size or less are merged
_SAVED_AS_UNKNOWN = 205 / 255  # the grey that ROS's map savers write


class _Settings(BaseModel):
    image: Annotated[str, Field(min_length=1)]
    resolution: Annotated[float, Field(ge=0.001, le=1)]
    origin: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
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
    resolution: float  # metres a cell
    origin: tuple[float, float, float]  # x, y and yaw

    def to_map(self, points: Doubles) -> Doubles:
        """(..., 2) on the grid to metres in the map's frame."""
        return np.asarray(points * self.resolution @ self._turn.T + self.origin[:2])

    def to_grid(self, positions: Doubles) -> Doubles:
        return np.asarray((positions - self.origin[:2]) @ self._turn / self.resolution)

    @property
    def _turn(self) -> Doubles:
        sin, cos = np.sin(self.origin[2]), np.cos(self.origin[2])
        return np.array([[cos, -sin], [sin, cos]])


def read_map(path: Path) -> OccupancyMap:
    if path.suffix.lower() in (".pgm", ".png"):
        raise InputError(f"{path} is a map's image. Give the YAML file that was saved beside it.")
    if not isinstance(content := read_yaml(path), dict):
        raise InputError(f"{path} is empty, or not a map's YAML file, which has `image` and `resolution`.")
    settings = parse(_Settings, content, path)
    image = path.parent / Path(settings.image).expanduser()
    free, occupied = _classify(*_read_image(image, path), settings)
    merged = max(1, int(_FINEST / settings.resolution + 1e-6))
    rows, columns = (size // merged for size in free.shape)
    free, occupied = (
        cells[::-1][: rows * merged, : columns * merged].reshape(rows, merged, columns, merged)
        for cells in (free, occupied)
    )
    free, occupied = np.asarray(free.all((1, 3))), np.asarray(occupied.any((1, 3)))
    return OccupancyMap(image, free, occupied, settings.resolution * merged, settings.origin)


def _read_image(path: Path, named_by: Path) -> tuple[Floats, Floats | None]:
    """Each pixel's brightness and, if the image has any, opacity, from 0 to 1."""
    if not path.is_file():
        raise InputError(f"{named_by} names the image {path}, which is missing. Copy it there.")
    too_large = InputError(f"{path} has more than {MAX_CELLS:,} pixels. Crop it, or save it more coarsely.")
    try:
        with Image.open(path, formats=("PPM", "PNG", "BMP", "JPEG")) as image:
            if image.width * image.height > MAX_CELLS:
                raise too_large
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                return np.asarray(image, np.float32) / np.float32(65535), None
            bands = [np.asarray(band) for band in image.convert("RGBA").split()]
            opacity = bands[3] / np.float32(255) if image.has_transparency_data else None
            return (bands[0].astype(np.float32) + bands[1] + bands[2]) / 765, opacity
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path} is cut off, damaged, or not a PGM or PNG image: {error}. Save or copy the map again."
        ) from None


def _classify(shade: Floats, opacity: Floats | None, settings: _Settings) -> tuple[Bools, Bools]:
    """The free cells and the occupied ones."""
    if settings.mode == "raw":  # a value is a percentage, and anything above 100 is unknown
        percent = np.rint(shade * 255)
        return percent < 100 * settings.free_thresh, (percent > 100 * settings.occupied_thresh) & (
            percent <= 100
        )
    known = np.ones(shade.shape, bool) if opacity is None else opacity == 1
    grey = np.abs(shade - _SAVED_AS_UNKNOWN) < 1e-3
    if settings.mode == "trinary" and opacity is not None:
        shade = (3 * shade + opacity) / 4
    likely = shade if settings.negate else 1 - shade
    occupied = (likely > settings.occupied_thresh) & known
    free = (likely < settings.free_thresh) & known & ~occupied
    # Nav2's own saver writes a free_thresh of 0.25, by which its grey for "unknown" reads back as free.
    if settings.mode == "trinary" and (mistaken := np.count_nonzero(free & grey)):
        note(
            f"By this map's free_thresh, Nav2 takes {mistaken:,} cells of grey 205 as free. Map savers write "
            "that grey for unknown space, so the graph keeps off them."
        )
        free &= ~grey
    return free, occupied
