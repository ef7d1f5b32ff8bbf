"""Cutting the simulator's 36 views out of an equirectangular panorama or a skybox.

Positions in a source are whole 256ths of a pixel, so a panorama that is turned by whole pixels, and
says so, gives the very same views.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlnse.base.arrays import Doubles, Floats
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, VIEWS

WIDTH, HEIGHT, VERTICAL_DEGREES = 640, 480, 60

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom
Packed: TypeAlias = NDArray[np.uint32]  # a pixel's bytes R, G, B and one unused, as one number
Fixed: TypeAlias = NDArray[np.int32]  # 256ths of a pixel, from the centre of the first

WHOLE: Box = (0, 0, WIDTH, HEIGHT)

# For each of Matterport's faces: where it looks, where its columns run and where its rows run, in
# the frame of the viewpoint's pose (x right, y down, z ahead). This is how the simulator shows them.
_FACES = np.array(
    [
        [[0, -1, 0], [-1, 0, 0], [0, 0, -1]],  # up
        [[0, 0, -1], [-1, 0, 0], [0, 1, 0]],  # behind
        [[-1, 0, 0], [0, 0, 1], [0, 1, 0]],  # left
        [[0, 0, 1], [1, 0, 0], [0, 1, 0]],  # ahead
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]],  # right
        [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],  # down
    ],
    np.float32,
)
_STRIP = 128  # rows
_EVEN_BYTES, _HALVES = np.uint32(0x00FF00FF), np.uint32(0x00800080)


def cut_panorama(
    panorama: Image.Image,
    heading: float = 0.0,
    views: Iterable[int] = range(VIEWS),
    window: Box = WHOLE,
    tilt: tuple[float, float] = (0.0, 0.0),
) -> Iterator[Image.Image]:
    """`heading` is the map heading of the RGB panorama's centre column. Sorted views are quickest.

    Views are black outside `window`, which saves the work on what an encoder crops away. `tilt` is the
    camera's pitch and roll as Photo Sphere metadata gives them: its front up, and then its right side down.
    """
    if any(tilt):
        yield from _cut_tilted(panorama, heading, views, window, *tilt)
        return
    width, height = panorama.size
    for row, in_row in groupby(views, lambda view: view // 12):
        x, y = _positions(*_level_angles(row, window), width, height)
        top, bottom = int(y.min()) >> 8, (int(y.max()) >> 8) + 2
        band = _packed(panorama.crop((0, top, width, bottom)))  # a third of the picture
        starts, down = ((y >> 8) - top) * width, _fraction(y)
        for view in in_row:
            turned = x + round((VIEW_HEADINGS[view] - heading) / (2 * np.pi) % 1 * width * 256)
            left, right = turned >> 8, (turned >> 8) + 1
            for columns in (left, right):
                np.subtract(columns, width, columns, where=columns >= width)  # far quicker than %
                columns += starts
            yield _framed(_sample(band, left, right, width, _fraction(turned), down), window)


def _cut_tilted(
    panorama: Image.Image, heading: float, views: Iterable[int], window: Box, pitch: float, roll: float
) -> Iterator[Image.Image]:
    """Here the views of a row share nothing, and may lie anywhere in the picture."""
    width, height = panorama.size
    pixels = np.empty(width * height, np.uint32)
    for top in range(0, height, _STRIP):  # packing it whole would hold two more copies
        strip = _packed(panorama.crop((0, top, width, min(height, top + _STRIP))))
        pixels[top * width :][: len(strip)] = strip
    to_camera = (_turn(1, 2, pitch) @ _turn(2, 0, roll)).T
    for view in views:
        rotation = (to_camera @ _turn(1, 0, VIEW_HEADINGS[view] - heading)).astype(np.float32)
        x, y = _positions(
            *_angles(np.einsum("ax,xp->ap", rotation, _rays(view // 12, window))), width, height
        )
        left, right = ((y >> 8) * width + ((x >> 8) + step) % width for step in (0, 1))
        yield _framed(_sample(pixels, left, right, width, _fraction(x), _fraction(y)), window)


def _turn(axis: int, towards: int, angle: float) -> Doubles:
    """(3, 3): the rotation that turns one axis towards another."""
    rotation, sin, cos = np.eye(3), np.sin(angle), np.cos(angle)
    rotation[np.ix_([axis, towards], [axis, towards])] = [[cos, -sin], [sin, cos]]
    return rotation


def cut_skybox(faces: Sequence[Image.Image], rotation: Doubles, window: Box = WHOLE) -> Iterator[Image.Image]:
    """All the views, from six square RGB faces. `rotation` is the (3, 3) corner of the viewpoint's pose."""
    size = faces[0].width
    pixels = np.concatenate([_packed(face) for face in faces])
    for view, heading in enumerate(VIEW_HEADINGS):
        to_pose = rotation.T @ _turn(1, 0, heading)
        axes, rays = _FACES @ to_pose.astype(np.float32), _rays(view // 12, window)
        # einsum, because BLAS would start threads of its own beside the encoder's.
        face = np.einsum("fx,xp->fp", axes[:, 0], rays).argmax(0)
        ahead, across, below = np.einsum("pax,xp->ap", axes.take(face, 0), rays)
        x, y = (
            _fixed((offset / ahead * size + size - 1) / 2).clip(0, (size - 1) * 256 - 1)
            for offset in (across, below)
        )
        left = (face.astype(np.int32) * size + (y >> 8)) * size + (x >> 8)
        yield _framed(_sample(pixels, left, left + 1, size, _fraction(x), _fraction(y)), window)


@cache
def _rays(row: int, window: Box) -> Floats:
    """(3, pixels): the map's x, y and z along which each pixel looks, in that row's view at heading 0."""
    focal = HEIGHT / 2 / np.tan(np.radians(VERTICAL_DEGREES) / 2)
    columns, rows = np.arange(*window[::2]), np.arange(*window[1::2])
    right, up = np.meshgrid(columns - (WIDTH - 1) / 2, (HEIGHT - 1) / 2 - rows)
    sin, cos = np.sin(VIEW_ELEVATIONS[12 * row]), np.cos(VIEW_ELEVATIONS[12 * row])
    return np.array([right, focal * cos - up * sin, focal * sin + up * cos], np.float32).reshape(3, -1)


@cache
def _level_angles(row: int, window: Box) -> tuple[Floats, Floats]:
    return _angles(_rays(row, window))


def _angles(rays: Floats) -> tuple[Floats, Floats]:
    """Those rays, as shares of a panorama's width to the right of its centre, and of its height below."""
    x, y, z = rays
    return np.arctan2(x, y) / np.float32(2 * np.pi), np.arctan2(-z, np.hypot(x, y)) / np.float32(np.pi)


def _positions(turns: Floats, drops: Floats, width: int, height: int) -> tuple[Fixed, Fixed]:
    x = _fixed(turns * width + (width - 1) / 2)
    return x, _fixed(drops * height + (height - 1) / 2).clip(0, (height - 1) * 256 - 1)


def _fixed(positions: NDArray[np.floating]) -> Fixed:
    return np.asarray(np.rint(positions * 256), np.int32)


def _fraction(positions: Fixed) -> Packed:
    return (positions & 255).view(np.uint32)


def _packed(image: Image.Image) -> Packed:
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32)


def _sample(pixels: Packed, left: Fixed, right: Fixed, stride: int, across: Packed, down: Packed) -> Packed:
    """Bilinear. `left` and `right` index the upper two neighbours, and the lower two are `stride` on."""
    upper, lower = (_blend(rows.take(left), rows.take(right), across) for rows in (pixels, pixels[stride:]))
    return _blend(upper, lower, down)


def _framed(pixels: Packed, window: Box) -> Image.Image:
    left, top, right, bottom = window
    part = Image.frombytes("RGB", (right - left, bottom - top), pixels.tobytes(), "raw", "RGBX")
    return part.crop((-left, -top, WIDTH - left, HEIGHT - top))


def _blend(first: Packed, second: Packed, share: Packed) -> Packed:
    """Two channels at a time: with an empty byte above each, their products cannot run into each other."""
    rest = 256 - share
    even = (first & _EVEN_BYTES) * rest + (second & _EVEN_BYTES) * share + _HALVES
    odd = (first >> 8 & _EVEN_BYTES) * rest + (second >> 8 & _EVEN_BYTES) * share + _HALVES
    return np.asarray(even >> 8 & _EVEN_BYTES | odd & ~_EVEN_BYTES, np.uint32)
