"""A simulated building: its ROS map, and what a camera sees in it. For benchmarks and tests.

Six rooms lie along a corridor, three on each side. Each has walls and a floor of its own colour, and a
cupboard. Metres and ROS's yaw throughout.
"""

import math
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from vlnse.base.arrays import Bools, Doubles

RESOLUTION, WIDTH, DEPTH = 0.05, 18.0, 12.4
ROOMS = {  # their middles
    **{"kitchen": (3.0, 9.8), "office": (9.0, 9.8), "library": (15.0, 9.8)},
    **{"workshop": (3.0, 2.6), "lounge": (9.0, 2.6), "store room": (15.0, 2.6)},
}
_UPPER, _LOWER = 7.2, 5.2  # the corridor's walls
# Left, bottom, right and top. Four rooms have a second door, so that there is a way round the first.
DOORS = [
    *((x - 0.5, _UPPER - 0.1, x + 0.5, _UPPER + 0.1) for x in (4.2, 8.0, 15.5)),
    *((x - 0.5, _LOWER - 0.1, x + 0.5, _LOWER + 0.1) for x in (2.0, 10.2, 13.8)),
    *((5.9, 10.3, 6.1, 11.3), (11.9, 1.2, 12.1, 2.2)),
]
COLOURS = np.array(  # the rooms', then the corridor's three stretches'
    [
        *((230, 40, 40), (40, 200, 40), (40, 40, 230), (230, 230, 40), (220, 40, 220), (40, 220, 220)),
        *((240, 240, 240), (240, 130, 30), (30, 30, 30)),
    ]
)
_EYE, _CEILING, _RAYS = 1.2, 2.6, 720


class Building:
    def __init__(self, closed: int | None = None) -> None:
        """`closed` is the number of a door that is shut."""
        self.solid: Bools = np.ones((round(DEPTH / RESOLUTION), round(WIDTH / RESOLUTION)), bool)
        self.paint = np.zeros(self.solid.shape, np.int64)  # each cell's place in COLOURS
        self.solid[_cells(0.1, _LOWER + 0.1, WIDTH - 0.1, _UPPER - 0.1)] = False
        for number, (x, y) in enumerate(ROOMS.values()):
            self.paint[_cells(x - 3, _LOWER, x + 3, _UPPER)] = 6 + number % 3
            self.paint[_cells(x - 3, y - 2.6, x + 3, y + 2.6)] = number
            self.solid[_cells(x - 2.9, y - 2.5, x + 2.9, y + 2.5)] = False
            corner = x - 2.9 + 0.9 * number, y + (1.9 if y > _UPPER else -2.5)
            self.solid[_cells(*corner, corner[0] + 1.2, corner[1] + 0.6)] = True
        for number, door in enumerate(DOORS):
            self.solid[_cells(*door)] = number == closed

    def write_map(self, path: Path, across: int = 1, down: int = 1) -> Path:
        """As ROS's map saver would. Several buildings side by side are joined by doors."""
        solid = self.solid.copy()
        if across * down > 1:
            solid[_cells(0, 5.7, WIDTH, 6.7)] = solid[_cells(8.4, 0, 9.4, 0.2)] = False
            solid[_cells(8.4, DEPTH - 0.2, 9.4, DEPTH)] = False
        solid = np.pad(np.tile(solid, (down, across)), 20, constant_values=True)
        seen = ndimage.binary_dilation(~solid, iterations=2)
        pixels = np.where(solid, np.where(seen, 0, 205), 254).astype(np.uint8)
        Image.fromarray(pixels[::-1]).save(path.with_suffix(".pgm"))
        settings = {"image": f"{path.stem}.pgm", "resolution": RESOLUTION, "origin": [-1.0, -1.0, 0.0]}
        path.write_text(yaml.dump(settings | {"negate": 0, "occupied_thresh": 0.65, "free_thresh": 0.196}))
        return path

    def panorama(self, x: float, y: float, yaw: float, width: int = 384) -> NDArray[np.uint8]:
        """Equirectangular, with `yaw` in its centre column."""
        across, down = np.meshgrid(np.arange(width) + 0.5, np.arange(width // 2) + 0.5)
        return self._render(
            x, y, yaw + np.pi - across / width * 2 * np.pi, np.tan(np.pi * (0.5 - 2 * down / width))
        )

    def photo(self, x: float, y: float, yaw: float, width: int = 128) -> NDArray[np.uint8]:
        """From a level camera: 4:3, and 60 degrees high."""
        height = width * 3 // 4
        focal = height / 2 / math.tan(math.radians(30))
        right, up = np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height))
        return self._render(x, y, yaw - np.arctan2(right, focal), up / np.hypot(right, focal))

    def _render(self, x: float, y: float, yaws: Doubles, slopes: Doubles) -> NDArray[np.uint8]:
        angles, reach = np.arange(_RAYS) * 2 * np.pi / _RAYS, np.arange(1, 400) * RESOLUTION
        rows, columns = (
            ((start + np.outer(way(angles), reach)) / RESOLUTION).astype(int).clip(0, size - 1)
            for start, way, size in zip((y, x), (np.sin, np.cos), self.solid.shape, strict=True)
        )
        ray = np.rint(yaws / (2 * np.pi) * _RAYS).astype(int) % _RAYS
        wall = self.solid[rows, columns].argmax(1)[ray]
        level = np.where(slopes < 0, _EYE, _CEILING - _EYE) / np.maximum(np.abs(slopes), 1e-6)
        step = np.minimum(wall, level / RESOLUTION).astype(int)  # at which the ray ends
        colour = COLOURS[self.paint[rows[ray, step], columns[ray, step]]]
        # Floors are duller than walls, ceilings are grey, and all fades with distance.
        strength = np.where(step == wall, 1.0, np.where(slopes < 0, 0.55, 0.0)) / (1 + reach[step] / 20)
        return np.asarray(128 + (colour - 128) * strength[..., None], np.uint8)


def _cells(left: float, bottom: float, right: float, top: float) -> tuple[slice, slice]:
    rows, columns = (
        slice(round(a / RESOLUTION), round(b / RESOLUTION)) for a, b in [(bottom, top), (left, right)]
    )
    return rows, columns
