"""What the agent sees. Angles are radians, and D is the bundle's feature width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnse_client import navigator_pb2 as wire
from vlnse_client.errors import InvalidInput
from vlnse_client.pictures import Picture, picture_bytes

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

VIEWS = 36
OBJECTS = "objects"  # the part in which they travel
_DEPTHS = (12, 256, 256)
_FLOAT32 = np.dtype("<f4")


@dataclass(frozen=True)
class Candidate:
    id: str
    heading: float  # relative to the agent's, clockwise
    elevation: float  # from the horizon
    # The view towards it is one of these two, or else is taken from the observation's panorama.
    features: ArrayLike | None = None  # (D,)
    picture: Picture | None = None
    position: Sequence[float] | None = None  # (x, y, z) in metres, if the members keep a map


@dataclass(frozen=True)
class Object:
    """One that is in view, for members that name an object, as on REVERIE."""

    id: str
    heading: float  # of its box's centre, relative to the agent's, clockwise
    elevation: float  # from the horizon
    width: float  # of its box, in pixels of a 640 x 480 view that is 60 degrees high
    height: float
    features: ArrayLike  # (Description.object_width,)


@dataclass(frozen=True, eq=False)
class Part:
    """An optional part of an observation, or an output of a decision. `describe()` lists both."""

    values: Any  # an array
    ids: Sequence[str] = ()  # of its rows, if it is a list of rows


@dataclass(frozen=True)
class Observation:
    heading: float  # the agent's own, in the map's frame: clockwise from +y
    elevation: float
    candidates: Sequence[Candidate]  # STOP is not among them
    panorama: ArrayLike | None = None  # (36, D) in the map's frame, if a member needs it
    panorama_picture: Picture | None = None  # equirectangular, 2:1; it stands in for `panorama` too
    panorama_heading: float | None = None  # the map heading of that picture's centre column
    # For members that keep a history or a map. An id then names one place for the whole episode.
    viewpoint: str | None = None  # where the agent is: after a move, the id of the candidate that it reached
    position: Sequence[float] | None = None  # (x, y, z) in metres, in the map's frame, with z up
    parts: Mapping[str, Part | ArrayLike] | None = None  # by name, if the members read any
    # A forward camera's twelve level views: straight ahead, and then clockwise. They stand in for `panorama`.
    ring: Sequence[Picture] | None = None
    objects: Sequence[Object] | None = None  # those in view, if the members name one. It may be empty
    # For members that walk on no graph, as ETPNav does. Their `ring` has square views, 90 degrees wide.
    depths: ArrayLike | None = None  # (12, 256, 256) metres, for the same views
    attempted: str | None = None  # the option it set out for: by default the last choice; "" for none
    own_waypoints: bool = False  # predict none, even if `candidates` is empty


def has_pictures(observation: Observation) -> bool:
    try:
        if observation.panorama_picture is not None or observation.ring is not None:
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
        ring = None if observation.ring is None else list(map(picture_bytes, observation.ring))
        return replace(
            observation, candidates=candidates, panorama_picture=read(observation.panorama_picture), ring=ring
        )
    except (AttributeError, TypeError):
        return observation


def encode_step(observation: Observation, number: int, tag: int, chosen: str | None = None) -> bytes:
    """A serialised Request. It shares nothing with the caller's buffers, so it can be replayed later."""
    request = wire.Request()
    request.step.number, request.step.tag = number, tag
    fill_observation(request.step.observation, observation, chosen)
    return request.SerializeToString()


def fill_observation(seen: wire.Observation, observation: Observation, chosen: str | None = None) -> None:
    """`chosen` is what `attempted` defaults to."""
    try:
        seen.heading, seen.elevation = float(observation.heading), float(observation.elevation)
        for candidate in observation.candidates:
            _fill_candidate(seen.candidates.add(), candidate, observation)
        if observation.panorama is not None:
            panorama = np.asarray(observation.panorama, _FLOAT32)
            if panorama.ndim != 2 or len(panorama) != VIEWS:
                raise InvalidInput(f"The panorama has shape {panorama.shape}, not ({VIEWS}, D).")
            seen.panorama = panorama.tobytes()
        if observation.panorama_picture is not None:
            seen.panorama_picture = picture_bytes(observation.panorama_picture)
            if observation.panorama_heading is not None:
                seen.panorama_heading = observation.panorama_heading
        if observation.ring is not None:
            seen.ring.extend(map(picture_bytes, observation.ring))
        if observation.viewpoint is not None:
            seen.viewpoint = observation.viewpoint
        if observation.position is not None:
            _fill_position(seen.position, observation.position)
        if observation.parts is not None:
            _fill_parts(seen, observation.parts)
        if observation.objects is not None:
            _fill_objects(seen, observation.objects)
        if observation.depths is not None:
            seen.depths, seen.own_waypoints = _depth_bytes(observation.depths), observation.own_waypoints
        if (attempted := chosen if observation.attempted is None else observation.attempted) is not None:
            seen.attempted = attempted
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInput(
            "A step takes an Observation whose viewpoint and candidates have text ids, and whose angles, "
            f"positions and features are numbers: {error}"
        ) from None


def _fill_candidate(message: wire.Candidate, candidate: Candidate, observation: Observation) -> None:
    message.id, message.heading, message.elevation = candidate.id, candidate.heading, candidate.elevation
    if candidate.features is not None:
        if candidate.picture is not None:
            raise InvalidInput(
                f"Candidate {candidate.id!r} has both features and a picture. Give one of them."
            )
        features = np.asarray(candidate.features, _FLOAT32)
        if features.ndim != 1 or not features.size:
            raise InvalidInput(
                f"The features of candidate {candidate.id!r} have shape {features.shape}, not (D,)."
            )
        message.features = features.tobytes()
    elif candidate.picture is not None:
        message.picture = picture_bytes(candidate.picture)
    elif observation.panorama is None and observation.panorama_picture is None and observation.ring is None:
        raise InvalidInput(
            f"Candidate {candidate.id!r} needs features or a picture, or the observation a panorama, a "
            "panorama_picture or a ring."
        )
    if candidate.position is not None:
        _fill_position(message.position, candidate.position)


def _fill_parts(seen: wire.Observation, parts: Mapping[str, Part | ArrayLike]) -> None:
    if not isinstance(parts, Mapping):
        raise InvalidInput(f"An observation's parts are a dict by name, not a {type(parts).__name__}.")
    for name, given in parts.items():
        part = given if isinstance(given, Part) else Part(given)
        try:
            if isinstance(part.ids, str):
                raise TypeError("its ids are one text, not a list")
            fill_part(seen.parts[name], part.values, part.ids)
        except (OverflowError, TypeError, ValueError) as error:
            raise InvalidInput(
                f"The part {name!r} must be an array of numbers, or Part(rows, ids) with text ids: {error}"
            ) from None


def _depth_bytes(depths: ArrayLike) -> bytes:
    metres = np.asarray(depths)
    if metres.shape not in (_DEPTHS, (*_DEPTHS, 1)):
        raise InvalidInput(
            f"The depths have shape {metres.shape}. They must be {_DEPTHS}: one for each view."
        )
    if metres.dtype.kind != "f":
        raise InvalidInput(f"The depths are {metres.dtype}: are they millimetres? Give metres, as floats.")
    with np.errstate(over="ignore"):
        return metres.astype(_FLOAT32, copy=False).tobytes()


def _fill_objects(seen: wire.Observation, objects: Sequence[Object]) -> None:
    if OBJECTS in seen.parts:
        raise InvalidInput(
            f"The observation has both objects and a part called {OBJECTS!r}. Give one of them."
        )
    if not all(isinstance(each, Object) and isinstance(each.id, str) for each in objects):
        raise InvalidInput("An observation's objects are a list of vlnse_client.Object, each with a text id.")
    features = [np.asarray(each.features, _FLOAT32) for each in objects]
    for each, own in zip(objects, features):
        if own.shape != (features[0].size,):
            raise InvalidInput(
                f"The features of object {each.id!r} have shape {own.shape}, not ({features[0].size},)."
            )
    geometry = [(each.heading, each.elevation, each.width, each.height) for each in objects]
    fill_part(seen.parts[OBJECTS], np.hstack([features, geometry]), [each.id for each in objects])


def fill_part(message: wire.Part, values: ArrayLike, ids: Sequence[str]) -> None:
    array = np.asarray(values, _FLOAT32)
    message.shape.extend(array.shape)
    message.values = array.tobytes()
    message.ids.extend(ids)


def _fill_position(message: wire.Position, position: Sequence[float]) -> None:
    if len(position) not in (2, 3):
        raise InvalidInput(f"A position is (x, y, z) or (x, y), not {len(position)} numbers.")
    message.x, message.y, message.z = (*position, 0.0)[:3]
