"""ETPNav's pictures and depths are replaced by their features and waypoints. A replay needs no more."""

import math

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.pictures.decoding import Picture, read_picture
from vlnse.pictures.depth import SIDE, Waypoint, pick_waypoints, read_depths
from vlnse.protocol.limits import Limits
from vlnse.protocol.pictures import SentPicture, encode_pictures
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.requests import FLOAT32, read_waypoints
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.world.observation import RING, RING_FEATURES, nearest_view
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import fill_part


class _SquareView(SentPicture):
    def read(self, max_pixels: int) -> Picture:
        picture = read_picture(self.data, self.name, max_pixels)
        if picture.width != picture.height:
            raise InputError(
                f"{self.name} has {picture.width} x {picture.height} pixels. Each view must be square, 90 "
                "degrees wide and high, and is best sent as 224 x 224."
            )
        return picture


class Surroundings:
    """As Pictures. `sense` must have run before `encoded`."""

    def __init__(self, seen: wire.Observation, loaded: LoadedEnsemble, limits: Limits) -> None:
        if loaded.encoder is None or loaded.depth is None:
            raise invalid(
                f"These members were loaded without their encoders, so they need {RING_FEATURES!r}."
            )
        self._encoder, self._model, self._max_pixels = loaded.encoder, loaded.depth, limits.max_picture_pixels
        if len(seen.ring) != RING or seen.panorama_picture or any(each.picture for each in seen.candidates):
            raise invalid(
                f"The members read a ring of {RING} pictures, straight ahead and then clockwise, and no "
                f"others. This observation's ring has {len(seen.ring)}."
            )
        self._depths = seen.depths
        if len(self._depths) != FLOAT32.itemsize * RING * SIDE**2:
            raise invalid(
                f"The members need the ring's depths: {RING} x {SIDE} x {SIDE} float32 values, in metres. "
                f"This observation has {len(self._depths) / FLOAT32.itemsize:.10g}."
            )
        read_waypoints(seen, limits)
        self.sent: list[SentPicture] = [
            _SquareView(f"Picture {place} of the ring", data) for place, data in enumerate(seen.ring)
        ]
        # A new message, because one keeps the memory of all that it ever held.
        self._rest = rest = wire.Observation(heading=seen.heading)
        rest.position.x, rest.position.y, rest.position.z = seen.position.x, seen.position.y, seen.position.z
        if seen.HasField("attempted"):
            rest.attempted = seen.attempted
        for each in seen.candidates:
            there = wire.Position(x=each.position.x, y=each.position.y, z=each.position.z)
            rest.candidates.add(id=each.id, heading=each.heading, position=there)
        rest.own_waypoints = seen.own_waypoints or bool(seen.candidates)

    def sense(self) -> Refused | None:
        """Encode the depths, and find any waypoints. Bad depths are no failure, so it does not raise."""
        try:
            depths = read_depths(np.frombuffer(self._depths, FLOAT32).reshape(RING, SIDE, SIDE))
        except InputError as error:
            return invalid(str(error))
        self._features, heat = self._model.sense(depths.shares)
        if not np.isfinite(heat).all():
            return Refused("model_failure", "The waypoint predictor's heat map is not finite.")
        # Where a camera saw nothing, nothing shows that the way is free.
        self._waypoints = [
            w for w in pick_waypoints(heat) if not depths.blind[nearest_view(w.heading, 0) % RING]
        ]
        return None

    def encode(self) -> list[Floats]:
        if refusal := self.sense():
            raise refusal
        return encode_pictures(self.sent, self._encoder, self._max_pixels)

    def encoded(self, features: list[Floats]) -> wire.Observation:
        seen = self._rest
        fill_part(seen.parts[RING_FEATURES], np.hstack([features, self._features]), ())
        for waypoint in () if seen.own_waypoints else self._waypoints:
            seen.candidates.append(_candidate(seen, waypoint))
        return seen


def _candidate(seen: wire.Observation, waypoint: Waypoint) -> wire.Candidate:
    heading, metres, here = seen.heading + waypoint.heading, waypoint.metres, seen.position
    there = wire.Position(
        x=here.x + metres * math.sin(heading), y=here.y + metres * math.cos(heading), z=here.z
    )
    return wire.Candidate(id=f"w{len(seen.candidates)}", heading=waypoint.heading, position=there)
