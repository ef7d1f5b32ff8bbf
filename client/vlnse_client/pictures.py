"""Pictures as callers have them, to the files that a server takes."""

from __future__ import annotations

import io
import os
import zlib
from pathlib import Path
from typing import Any, Union

import numpy as np

from vlnse_client.errors import InvalidInput

# A JPEG's or PNG's bytes, its path, or an array: (height, width) grey, or (height, width, 3) RGB, or RGBA.
Picture = Union[bytes, bytearray, memoryview, str, "os.PathLike[str]", "np.ndarray[Any, Any]"]

_CHANNELS = ((), (1,), (3,), (4,))  # what may follow height and width in a shape


def picture_bytes(picture: Picture) -> bytes:
    if isinstance(picture, np.ndarray):
        return _png(picture)
    if isinstance(picture, (str, os.PathLike)):
        try:
            picture = Path(picture).expanduser().read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidInput(f"Cannot read the picture: {str(error)[:300]}") from None
    if not isinstance(picture, (bytes, bytearray, memoryview)):
        raise InvalidInput(
            f"A picture is a JPEG's or PNG's bytes, its path, or a numpy array, not {type(picture).__name__}."
        )
    if not picture:
        raise InvalidInput("The picture is empty: it has no bytes.")
    return bytes(picture)


def _png(pixels: np.ndarray[Any, Any]) -> bytes:
    """Lossless, so that an array scores as its file would."""
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in _CHANNELS
        or not pixels.size
        or pixels.dtype.name not in ("uint8", "uint16")
    ):
        raise InvalidInput(
            f"The picture is an array of {pixels.dtype} with shape {pixels.shape}. It must be uint8 or "
            "uint16, and (height, width) grey, (height, width, 3) RGB or (height, width, 4) RGBA."
        )
    from PIL import Image  # only here, so that a robot that sends no arrays never loads it

    if pixels.itemsize == 2:  # the encoder reads only the upper 8 bits
        pixels = (pixels >> 8).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE)  # the quickest, on photos
    return file.getvalue()
