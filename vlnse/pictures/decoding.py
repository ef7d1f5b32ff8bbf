"""JPEG and PNG to upright RGB. All that a header can show is refused before any pixel is decoded."""

import io
import math
import re
import struct
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from vlnse.base.errors import InputError

MAX_PIXELS = 80_000_000  # a 360 camera's largest usual photo is 11,904 x 5,952
MAX_ELONGATION = 4  # of a view, whose short side is scaled up to the encoder's size
MAX_SCANS = 500  # of a progressive JPEG. Each is a pass over the whole picture, and 10 are usual

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)  # what Pillow raises
# In XMP, as an element or as an attribute.
_POSE = re.compile(
    rb"""Pose(Pitch|Roll)Degrees\s{0,9}(?:>|=\s{0,9}["'])\s{0,9}([-+]?\d{1,3}(?:\.\d+)?)[\s<"']"""
)
_UPRIGHT = {  # by EXIF orientation; from 5 on, the sides swap
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A file whose header has been checked."""

    name: str  # as messages call it
    data: bytes
    width: int  # once upright
    height: int
    orientation: int
    tilt: tuple[float, float] = (0.0, 0.0)  # a 360 camera's own pitch and roll, in radians

    def decode(self) -> Image.Image:
        try:
            image: Image.Image = _open(self.data, self.name)
            image.load()
        except _DAMAGE as error:
            raise _damaged(self.name, error) from None
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != "RGB":
            image.info.pop("transparency", None)
            image = image.convert("RGB")
        return image.transpose(_UPRIGHT[self.orientation]) if self.orientation in _UPRIGHT else image


def read_picture(data: bytes, name: str, max_pixels: int = MAX_PIXELS) -> Picture:
    try:
        image = _open(data, name)
        assert image.fp
        pixels_at = image.fp.tell()
        # The base class's method, because a PNG's own would decode it.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DAMAGE as error:
        raise _damaged(name, error) from None
    width, height = image.size
    if width * height > max_pixels:
        raise InputError(
            f"{name} has {width} x {height} pixels, and the limit is {max_pixels:,} pixels. Scale it down."
        )
    # Cameras put a thumbnail before the pixels and their own data after them.
    if data.rfind(b"\xff\xd9" if image.format == "JPEG" else b"IEND", pixels_at) < 0:
        raise _damaged(name, "its end is missing")
    if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_SCANS:
        raise InputError(f"{name} is a progressive JPEG of more than {MAX_SCANS} scans. Save it again.")
    orientation = orientation if orientation in _UPRIGHT else 1
    degrees = dict(_POSE.findall(image.info.get("xmp") or b""))
    pitch, roll = (math.radians(float(degrees.get(each, 0))) for each in (b"Pitch", b"Roll"))
    sides = (height, width) if orientation >= 5 else (width, height)
    return Picture(name, data, *sides, orientation, (pitch, roll))


def read_panorama(data: bytes, name: str, max_pixels: int = MAX_PIXELS) -> Picture:
    picture = read_picture(data, name, max_pixels)
    if abs(picture.width - 2 * picture.height) > 1 or picture.height < 2:
        raise InputError(
            f"{name} has {picture.width} x {picture.height} pixels, which is not 2:1. A panorama must be "
            "equirectangular and whole: 360 degrees wide and 180 high."
        )
    return picture


def read_view(data: bytes, name: str, max_pixels: int = MAX_PIXELS) -> Picture:
    picture = read_picture(data, name, max_pixels)
    if max(picture.width, picture.height) > MAX_ELONGATION * min(picture.width, picture.height):
        raise InputError(
            f"{name} has {picture.width} x {picture.height} pixels, and one side may be at most "
            f"{MAX_ELONGATION} times the other. Send an ordinary camera's view, such as 640 x 480."
        )
    return picture


def _open(data: bytes, name: str) -> ImageFile.ImageFile:
    if not data.startswith((_JPEG, _PNG)):
        raise InputError(f"{name} is neither a JPEG nor a PNG. Convert it to one of those formats.")
    return (JpegImageFile if data.startswith(_JPEG) else PngImageFile)(io.BytesIO(data))


def _damaged(name: str, reason: object) -> InputError:
    return InputError(f"{name} is cut off or damaged: {reason}. Copy or take it again.")
