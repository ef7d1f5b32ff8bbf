"""What the agent sees. Angles are radians, and D is the bundle's feature width."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnse_client import navigator_pb2 as wire
from vlnse_client.errors import InvalidInput

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

VIEWS = 36
_FLOAT32 = np.dtype("<f4")
_ANGLES = struct.Struct("<BdBd")  # a heading and an elevation, each after its key: 8 * field number + 1


@dataclass(frozen=True)
class Candidate:
    id: str
    heading: float  # relative to the agent's, clockwise
    elevation: float  # from the horizon
    features: ArrayLike  # (D,), the view towards it


@dataclass(frozen=True)
class Observation:
    heading: float  # the agent's own, in the map's frame: clockwise from +y
    elevation: float
    candidates: Sequence[Candidate]  # STOP is not among them
    panorama: ArrayLike | None = None  # (36, D) in the map's frame, if a member needs it


def encode_step(observation: Observation, number: int, tag: int) -> bytes:
    """A serialised Request. It shares nothing with the caller's buffers, so it can be replayed later.

    The fields are framed here, which copies features once. The generated classes copy them four times.
    """
    parts: list[Any] = []
    try:
        parts.append(_ANGLES.pack(0x09, observation.heading, 0x11, observation.elevation))
        size = _ANGLES.size
        for candidate in observation.candidates:
            features = np.asarray(candidate.features, _FLOAT32, "C")
            if features.ndim != 1:
                raise InvalidInput(
                    f"The features of candidate {candidate.id!r} have shape {features.shape}, not (D,)."
                )
            name = str.encode(candidate.id)
            before, after = _candidate_frame(len(name), features.nbytes)
            angles = _ANGLES.pack(0x11, candidate.heading, 0x19, candidate.elevation)
            head = before + name + angles + after
            parts += (head, features)
            size += len(head) + features.nbytes
        if observation.panorama is not None:
            panorama = np.asarray(observation.panorama, _FLOAT32, "C")
            if panorama.ndim != 2 or len(panorama) != VIEWS:
                raise InvalidInput(f"The panorama has shape {panorama.shape}, not ({VIEWS}, D).")
            head = _frame(wire.Observation.PANORAMA_FIELD_NUMBER, panorama.nbytes)
            parts += (head, panorama)
            size += len(head) + panorama.nbytes
    except (AttributeError, OverflowError, TypeError, ValueError, struct.error) as error:
        raise InvalidInput(
            "A step takes an Observation whose candidates have text ids, and whose angles and features "
            f"are numbers: {error}"
        ) from None
    step = wire.Step(number=number, tag=tag).SerializeToString()
    step += _frame(wire.Step.OBSERVATION_FIELD_NUMBER, size)
    return b"".join([_frame(wire.Request.STEP_FIELD_NUMBER, len(step) + size), step, *parts])


@lru_cache(1024)
def _frame(field: int, size: int) -> bytes:
    """What protobuf puts before `size` bytes of a field: its key, then the size in groups of 7 bits."""
    frame = [field << 3 | 2]
    while size > 0x7F:
        frame.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*frame, size])


@lru_cache(1024)
def _candidate_frame(id_size: int, features_size: int) -> tuple[bytes, bytes]:
    """What comes before a candidate's id, and before its features."""
    before_id = _frame(wire.Candidate.ID_FIELD_NUMBER, id_size)
    before_features = _frame(wire.Candidate.FEATURES_FIELD_NUMBER, features_size)
    size = len(before_id) + id_size + _ANGLES.size + len(before_features) + features_size
    return _frame(wire.Observation.CANDIDATES_FIELD_NUMBER, size) + before_id, before_features
