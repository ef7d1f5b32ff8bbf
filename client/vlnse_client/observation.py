"""What the agent sees. Angles are radians, and D is the bundle's feature width."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnse_client import navigator_pb2 as wire
from vlnse_client.errors import InvalidInput
from vlnse_client.pictures import Picture, picture_bytes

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
    # The view towards it is one of these two, or else is cut from the observation's panorama_picture.
    features: ArrayLike | None = None  # (D,)
    picture: Picture | None = None


@dataclass(frozen=True)
class Observation:
    heading: float  # the agent's own, in the map's frame: clockwise from +y
    elevation: float
    candidates: Sequence[Candidate]  # STOP is not among them
    panorama: ArrayLike | None = None  # (36, D) in the map's frame, if a member needs it
    panorama_picture: Picture | None = None  # equirectangular, 2:1; it stands in for `panorama` too
    panorama_heading: float | None = None  # the map heading of that picture's centre column


def has_pictures(observation: Observation) -> bool:
    try:
        if observation.panorama_picture is not None:
            return True
        return any(candidate.picture is not None for candidate in observation.candidates)
    except (AttributeError, TypeError):
        return False  # encode_step says what is wrong with it


def with_pictures_read(observation: Observation) -> Observation:
    """The same, with every picture as a file's bytes. This is the slow part of encoding a step."""

    def read(picture: Picture | None) -> bytes | None:
        return None if picture is None else picture_bytes(picture)

    try:
        candidates = [replace(each, picture=read(each.picture)) for each in observation.candidates]
        return replace(
            observation, candidates=candidates, panorama_picture=read(observation.panorama_picture)
        )
    except (AttributeError, TypeError):
        return observation


def encode_step(observation: Observation, number: int, tag: int) -> bytes:
    """A serialised Request. It shares nothing with the caller's buffers, so it can be replayed later.

    The fields are framed here, which copies features once. The generated classes copy them four times.
    """
    parts: list[Any] = []
    try:
        parts.append(_ANGLES.pack(0x09, observation.heading, 0x11, observation.elevation))
        size = _ANGLES.size
        for candidate in observation.candidates:
            if candidate.features is None or candidate.picture is not None:
                parts.append(_pictured_candidate(candidate, observation))
                size += len(parts[-1])
                continue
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
        if observation.panorama_picture is not None:
            data, heading = picture_bytes(observation.panorama_picture), observation.panorama_heading
            parts.append(
                wire.Observation(panorama_picture=data, panorama_heading=heading).SerializeToString()
            )
            size += len(parts[-1])
    except (AttributeError, OverflowError, TypeError, ValueError, struct.error) as error:
        raise InvalidInput(
            "A step takes an Observation whose candidates have text ids, and whose angles and features "
            f"are numbers: {error}"
        ) from None
    step = wire.Step(number=number, tag=tag).SerializeToString()
    step += _frame(wire.Step.OBSERVATION_FIELD_NUMBER, size)
    return b"".join([_frame(wire.Request.STEP_FIELD_NUMBER, len(step) + size), step, *parts])


def _pictured_candidate(candidate: Candidate, observation: Observation) -> bytes:
    if candidate.features is not None:
        raise InvalidInput(f"Candidate {candidate.id!r} has both features and a picture. Give one of them.")
    if candidate.picture is None and observation.panorama_picture is None:
        raise InvalidInput(
            f"Candidate {candidate.id!r} needs features or a picture, or the observation a panorama_picture."
        )
    message = wire.Candidate(
        id=candidate.id,
        heading=float(candidate.heading),
        elevation=float(candidate.elevation),
        picture=b"" if candidate.picture is None else picture_bytes(candidate.picture),
    ).SerializeToString()
    return _frame(wire.Observation.CANDIDATES_FIELD_NUMBER, len(message)) + message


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
