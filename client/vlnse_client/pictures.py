"""Pictures as callers have them, to the files that a server takes."""

from __future__ import annotations

import array
import io
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from vlnse_client.errors import InvalidInput

if TYPE_CHECKING:
    from PIL.Image import Image

# A JPEG's or PNG's path, or its bytes, as in a CompressedImage's `data` or from cv2.imencode. Or else a PIL
# image, or an array of pixels: (height, width) grey, or (height, width, 3) RGB, or RGBA.
Picture = Union[
    bytes, bytearray, memoryview, "array.array[int]", str, "os.PathLike[str]", "Image", "np.ndarray[Any, Any]"
]

_CHANNELS = ((), (1,), (3,), (4,))  # what may follow height and width in a shape
_FILE_STARTS = b"\xff\xd8\xff", b"\x89PNG"


def picture_bytes(picture: Picture) -> bytes:
    if isinstance(picture, np.ndarray):
        flat = picture.itemsize == 1 and picture.size in picture.shape
        return (
            picture.tobytes()
            if flat and picture.tobytes().startswith(_FILE_STARTS)
            else _from_pixels(picture)
        )
    if isinstance(picture, (str, os.PathLike)):
        try:
            picture = Path(picture).expanduser().read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidInput(f"Cannot read the picture: {str(error)[:300]}") from None
    if not isinstance(picture, (bytes, bytearray, memoryview, array.array)):
        return _from_image(picture)
    if not picture:
        raise InvalidInput("The picture is empty: it has no bytes.")
    return bytes(picture)


def _from_image(image: object) -> bytes:
    """With the notes that say which way is up, so that it scores as the file that it was opened from."""
    from PIL import Image, PngImagePlugin  # only here, so that a robot that sends files never loads it

    if not isinstance(image, Image.Image):
        raise InvalidInput(
            "A picture is a JPEG's or PNG's bytes, its path, a PIL image or a numpy array, not "
            f"{type(image).__name__}."
        )
    notes = PngImagePlugin.PngInfo()
    if xmp := image.info.get("xmp"):
        notes.add_itxt("XML:com.adobe.xmp", xmp)
    try:
        if image.mode == "F":
            raise ValueError("its pixels are floats, which have no fixed white. Convert it to RGB")
        kept = image if image.mode in ("L", "RGB", "I", "I;16") else image.convert("RGB")
        return _png(kept, exif=image.getexif(), pnginfo=notes)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"Cannot read the PIL image: {error}.") from None


def _from_pixels(pixels: np.ndarray[Any, Any]) -> bytes:
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in _CHANNELS
        or not pixels.size
        or pixels.dtype.name not in ("uint8", "uint16")
    ):
        raise InvalidInput(
            f"The picture is an array of {pixels.dtype} with shape {pixels.shape}. It must be uint8 or "
            "uint16, and (height, width) grey, (height, width, 3) RGB or (height, width, 4) RGBA; or else "
            "hold the bytes of a JPEG or PNG."
        )
    from PIL import Image

    if pixels.itemsize == 2:  # the encoder reads only the upper 8 bits
        pixels = (pixels >> 8).astype(np.uint8)
    return _png(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _png(image: Image, **notes: Any) -> bytes:
    """Lossless, so that pixels score as their file would."""
    image.save(file := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE, **notes)  # the quickest, on photos
    return file.getvalue()
