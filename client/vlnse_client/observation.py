"""What the agent sees. Angles are radians, and D is the bundle's feature width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vlnse_client import navigator_pb2 as wire
from vlnse_client.errors import InvalidInput

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

VIEWS = 36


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
    """A serialised Request. It shares nothing with the caller's buffers, so it can be replayed later."""
    request = wire.Request()
    request.step.number, request.step.tag = number, tag
    seen = request.step.observation
    try:
        seen.heading, seen.elevation = float(observation.heading), float(observation.elevation)
        for candidate in observation.candidates:
            features = np.asarray(candidate.features, "<f4")
            if features.ndim != 1:
                raise InvalidInput(
                    f"The features of candidate {candidate.id!r} have shape {features.shape}, not (D,)."
                )
            seen.candidates.add(
                id=candidate.id,
                heading=float(candidate.heading),
                elevation=float(candidate.elevation),
                features=features.tobytes(),
            )
        if observation.panorama is not None:
            panorama = np.asarray(observation.panorama, "<f4")
            if panorama.ndim != 2 or len(panorama) != VIEWS:
                raise InvalidInput(f"The panorama has shape {panorama.shape}, not ({VIEWS}, D).")
            seen.panorama = panorama.tobytes()
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInput(
            "A step takes an Observation whose candidates have text ids, and whose angles and features "
            f"are numbers: {error}"
        ) from None
    return request.SerializeToString()
