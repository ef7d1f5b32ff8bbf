"""The record of a picture encoder, which travels from the feature file through snapshots to the bundle."""

from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlnse.base.arrays import Floats
from vlnse.base.files import Record, check_version, parse
from vlnse.pictures.projection import HEIGHT, WIDTH, Box

VERSION = 1  # it also stands for the way in which views are cut

Pixels: TypeAlias = NDArray[np.uint8]  # (height, width, 3) RGB, or a batch of those
Pooling = Literal["pooler", "first-token"]


class Preprocessing(Record):
    resize: int | tuple[int, int]  # the shorter side, or the width and height
    resample: int  # Pillow's number for the filter
    crop: tuple[int, int]  # width and height, about the centre
    # The model gets (pixel * scale - mean) / std. That is a part of its graph.
    scale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def prepare(self, view: Image.Image) -> Pixels:
        size, box = self._plan(*view.size)
        return np.asarray(view.resize(size, self.resample).crop(box))

    @property
    def window(self) -> Box:
        """The part of a standard view that can reach the encoder."""
        size, box = self._plan(WIDTH, HEIGHT)
        scale = np.divide((WIDTH, HEIGHT), size)
        reach = 5 * np.maximum(scale, 1) + 1  # of Pillow's widest filter
        corners = np.clip([box[:2] * scale - reach, box[2:] * scale + reach], 0, (WIDTH, HEIGHT))
        left, top, right, bottom = corners.astype(int).ravel().tolist()
        return left, top, right, bottom

    def _plan(self, width: int, height: int) -> tuple[tuple[int, int], Box]:
        """The size to resize to, and what to crop from that."""
        size = self.resize
        if isinstance(size, int):
            size = (size * width // min(width, height), size * height // min(width, height))
        left, top = (size[0] - self.crop[0]) // 2, (size[1] - self.crop[1]) // 2
        return size, (left, top, left + self.crop[0], top + self.crop[1])


class EncoderSpec(Record):
    version: int = VERSION
    source: str  # a name on the hub, or a folder. Only a hint at where the weights are
    weights_sha256: str
    pooling: Pooling
    width: int
    preprocessing: Preprocessing

    @property
    def name(self) -> str:
        """Without the path to a folder, which is of no use elsewhere."""
        return Path(self.source).name if Path(self.source).is_absolute() else self.source

    def same_as(self, other: "EncoderSpec") -> bool:
        return self == other.model_copy(update={"source": self.source})


class PictureEncoder(Protocol):
    spec: EncoderSpec

    def encode(self, pixels: Pixels) -> Floats:
        """(N, height, width, 3) to (N, D)."""


def recorded_encoder(stored: dict[str, Any] | None, source: object) -> EncoderSpec | None:
    """None unless `vlnse features` wrote the record."""
    if not stored or "weights_sha256" not in stored:
        return None
    check_version(stored, VERSION, source)
    return parse(EncoderSpec, stored, source)


def sample_views(count: int) -> list[Image.Image]:
    """Made-up views, from coarse to fine, on which two implementations are compared."""
    random = np.random.default_rng(0)
    grids = (random.integers(256, size=(3 * 3**k, 4 * 3**k, 3), dtype=np.uint8) for k in range(count))
    return [Image.fromarray(grid).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC) for grid in grids]
