"""What an agent sees, and the packed layout in which batches reach a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from vlnse.base.arrays import Doubles, Floats, Ints

# A panorama's view 12 * row + column; rows look down, level and up, and columns turn clockwise from +y.
VIEWS = 36
VIEW_ANGLE = np.pi / 6  # between columns, and between rows
VIEW_HEADINGS: Doubles = np.tile(np.arange(12) * np.pi / 6, 3)
VIEW_ELEVATIONS: Doubles = np.repeat(np.arange(-1, 2) * np.pi / 6, 12)
_ROUNDING = 1e-6  # pi / 2 as a float32 is a little more than pi / 2
MAX_HEADING, MAX_ELEVATION = 4 * np.pi + _ROUNDING, np.pi / 2 + _ROUNDING  # more is probably degrees
RING = 12  # level views around an agent: straight ahead, and then clockwise
RING_FEATURES = "ring_features"  # the part that has their colour and depth features, for ETPNav

A = TypeVar("A")  # a numpy array, or a torch tensor inside a model
_NESTED = (tuple, dict)  # in a batch
_ID_BYTES = 64  # that Python needs for an id, beside its characters


class Part(NamedTuple):
    """An optional part of an observation, or an output of a decision: see vlnse.ensemble.parts."""

    values: Floats
    ids: Sequence[str] = ()  # of its rows, if it is a list of rows

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(_ID_BYTES + len(each.encode()) for each in self.ids)


@dataclass(frozen=True, slots=True)
class Observation:
    heading: float  # the agent's own, in the map's frame
    elevation: float
    ids: Sequence[str]  # of the C candidates; STOP is not among them
    features: Floats  # (C, D), the view towards each
    headings: Doubles  # (C,), relative to the agent's, clockwise
    elevations: Doubles  # (C,), from the horizon
    panorama: Floats | None = None  # (36, D), in the map's frame
    # For members that keep a history or a map. An id then names one place for the whole episode.
    viewpoint: str | None = None  # where the agent is
    positions: Doubles | None = None  # (1 + C, 3), metres with z up: the agent's, then the candidates'
    parts: Mapping[str, Part] = field(default_factory=dict)  # by name, for members that declare them
    # Without a graph, the candidates are waypoints. This is the option that the agent set out for, if any.
    attempted: str | None = None

    @property
    def nbytes(self) -> int:
        views = self.features.nbytes + (0 if self.panorama is None else self.panorama.nbytes)
        return views + sum(part.nbytes for part in self.parts.values()) if self.parts else views


class Packing(NamedTuple, Generic[A]):
    """Maps between N packed rows, which linear layers see, and the (B, W) grid that attention needs."""

    slots: A  # (B, W) int: the row in each cell
    mask: A  # (B, W) bool: False in the padding
    cells: A  # (N,) int: each row's place in the flattened grid


class TextBatch(NamedTuple, Generic[A]):
    tokens: A  # (N,) int
    slots: A  # a Packing of the tokens, with W = L
    mask: A
    cells: A

    @property
    def packing(self) -> Packing[A]:
        return Packing(self.slots, self.mask, self.cells)


class PackedRows(NamedTuple, Generic[A]):
    """A batch of a part that has rows. An episode may have none, so a blank row of zeros comes first."""

    rows: A  # (N, ...): each episode's blank row, then its own
    slots: A  # a Packing of those, with W = 1 + the most rows
    mask: A
    cells: A

    @property
    def packing(self) -> Packing[A]:
        return Packing(self.slots, self.mask, self.cells)


class ObservationBatch(NamedTuple, Generic[A]):
    """An angle is [sin heading, cos heading, sin elevation, cos elevation]."""

    pose: A  # (B, 4), the agent's own angle
    features: A  # (N, D): each episode's candidates, then its STOP row of zeros
    angles: A  # (N, 4), zeros for STOP
    slots: A  # a Packing of those rows, with W = C + 1
    mask: A
    cells: A
    panorama: A  # (B, 36, D), or (B, 0, D) where no member reads it
    panorama_angles: A  # (B, 36, 4) or (B, 0, 4)
    parts: dict[str, Any] = {}

    @property
    def packing(self) -> Packing[A]:
        return Packing(self.slots, self.mask, self.cells)


def nearest_view(heading: ArrayLike, elevation: ArrayLike) -> Ints:
    """The view that shows a direction, given in the map's frame."""
    half = 0.5 + 1e-6  # so that rounding does not decide a tie, such as 45 degrees
    column = np.floor(np.asarray(heading) / VIEW_ANGLE + half) % 12
    row = np.minimum(np.maximum(np.floor(np.asarray(elevation) / VIEW_ANGLE + half), -1), 1) + 1
    return np.asarray(12 * row + column, np.int64)


def direction(offsets: Doubles) -> tuple[Doubles, Doubles]:
    """The headings, in the map's frame, and elevations of (..., 3) straight lines."""
    dx, dy, dz = offsets.T
    return np.arctan2(dx, dy), np.arctan2(dz, np.hypot(dx, dy))


def arrays_of(batch: Any, prefix: str = "") -> dict[str, Any]:
    """A batch's arrays by name. Those further inside it are named like "views.slots"."""
    arrays: dict[str, Any] = {}
    for name, value in _fields_of(batch):
        if isinstance(value, _NESTED):
            arrays |= arrays_of(value, f"{prefix}{name}.")
        else:
            arrays[prefix + name] = value
    return arrays


def with_arrays(batch: Any, arrays: Mapping[str, Any], prefix: str = "") -> Any:
    """The inverse of `arrays_of`: a batch of the same kind, made of these."""
    fields = {
        name: with_arrays(value, arrays, f"{prefix}{name}.")
        if isinstance(value, _NESTED)
        else arrays[prefix + name]
        for name, value in _fields_of(batch)
    }
    return type(batch)(**fields)


def _fields_of(batch: Any) -> Iterable[tuple[str, Any]]:
    return batch.items() if isinstance(batch, dict) else zip(batch._fields, batch, strict=True)


def packing_of(lengths: Sequence[int] | Ints) -> Packing[np.ndarray]:
    if len(lengths) == 1:  # a lone robot's batch, in a third of the time
        cells = np.arange(lengths[0])
        return Packing(cells[None].copy(), cells[None] >= 0, cells)
    counts = np.asarray(lengths)
    columns = np.arange(counts.max())
    mask = columns < counts[:, None]
    # Padding repeats the episode's own first row: another episode's NaN would get through the mask.
    slots = (counts.cumsum() - counts)[:, None] + mask * columns
    return Packing(slots, mask, mask.ravel().nonzero()[0])


def pack_text(instructions: Sequence[Ints]) -> TextBatch[np.ndarray]:
    return TextBatch(np.concatenate(instructions), *packing_of([len(tokens) for tokens in instructions]))


def angle_features(heading: Doubles, elevation: Doubles) -> Floats:
    """(...,) to (..., 4)."""
    angles = np.empty((*heading.shape, 4), np.float32)
    angles[..., 0], angles[..., 1] = np.sin(heading), np.cos(heading)
    angles[..., 2], angles[..., 3] = np.sin(elevation), np.cos(elevation)
    return angles
