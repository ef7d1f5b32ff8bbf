"""Pictures as callers have them, to the files that a server takes."""

from __future__ import annotations

import os
import struct
import zlib
from pathlib import Path
from typing import Any, Union

import numpy as np

from vlnse_client.errors import InvalidInput

# A JPEG's or PNG's bytes, its path, or an array: (height, width) grey, or (height, width, 3) RGB, or RGBA.
Picture = Union[bytes, bytearray, memoryview, str, "os.PathLike[str]", "np.ndarray[Any, Any]"]

_COLOUR_TYPES = {(): 0, (1,): 0, (3,): 2, (4,): 6}  # PNG's, by what follows height and width in a shape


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
    """Lossless, so that an array scores as its file would. Written here, so that robots need no Pillow."""
    colour = _COLOUR_TYPES.get(pixels.shape[2:]) if pixels.ndim >= 2 and pixels.size else None
    if colour is None or pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InvalidInput(
            f"The picture is an array of {pixels.dtype} with shape {pixels.shape}. It must be uint8 or "
            "uint16, and (height, width) grey, (height, width, 3) RGB or (height, width, 4) RGBA."
        )
    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    lines = np.insert(rows, 0, 2, axis=1)  # filter 2: a row is its difference from the one above
    lines[1:, 1:] -= rows[:-1]
    packer = zlib.compressobj(strategy=zlib.Z_RLE)  # several times quicker than the default, on photos
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, colour),
        b"IDAT" + packer.compress(lines.tobytes()) + packer.flush(),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])
