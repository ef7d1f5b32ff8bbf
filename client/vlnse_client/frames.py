"""From ROS's frames to ours. Its yaw turns anticlockwise from +x, and our heading clockwise from +y."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from vlnse_client.errors import InvalidInput
from vlnse_client.observation import Candidate, Observation
from vlnse_client.pictures import Picture


def heading_from_quaternion(quaternion: Sequence[float]) -> float:
    """pi / 2 minus the yaw of (x, y, z, w), in ROS's order. From 0 to 2 pi."""
    if len(quaternion) != 4 or not 0.9 < math.hypot(*quaternion) < 1.1:
        raise InvalidInput(f"An orientation is a unit quaternion (x, y, z, w), not {tuple(quaternion)}.")
    x, y, z, w = quaternion
    if w * w + z * z < x * x + y * y:
        raise InvalidInput(
            f"The quaternion {tuple(quaternion)} has the robot upside down: is w first? Give (x, y, z, w)."
        )
    return math.atan2(w * w + x * x - y * y - z * z, 2 * (x * y + w * z)) % math.tau


def observation_from_pose(
    position: Sequence[float],
    quaternion: Sequence[float],
    waypoints: Mapping[str, Sequence[float]],
    panorama: Picture,
    camera_yaw: float = 0.0,
    viewpoint: str | None = None,
) -> Observation:
    """What a robot with a 360 camera sees. Each waypoint becomes a candidate, named by its key.

    Positions are (x, y) or (x, y, z) in the map's frame, and a waypoint is level unless both have a z.
    `camera_yaw` is how far the panorama's centre column is turned to the left of the robot's front.
    `viewpoint` names the waypoint at which the robot stands, for members that keep a map or a history.
    """
    if not abs(camera_yaw) <= math.tau:
        raise InvalidInput(f"camera_yaw is {camera_yaw:g}, past 2 pi: is it in degrees? Give radians.")
    heading, candidates = heading_from_quaternion(quaternion), []
    level = position[2] if len(position) > 2 else 0.0
    for name, waypoint in waypoints.items():
        if not {len(position), len(waypoint)} <= {2, 3}:
            raise InvalidInput(f"The position and waypoint {name!r} must each be (x, y) or (x, y, z).")
        x, y, z = (*(there - here for here, there in zip(position, waypoint)), 0.0)[:3]
        if x == y == 0:
            raise InvalidInput(f"The robot stands at waypoint {name!r}, so that is no move. Leave it out.")
        turn = math.remainder(math.atan2(x, y) - heading, math.tau)
        there = (waypoint[0], waypoint[1], level + z)
        candidates.append(Candidate(name, turn, math.atan2(z, math.hypot(x, y)), position=there))
    return Observation(
        heading,
        0.0,
        candidates,
        panorama_picture=panorama,
        panorama_heading=heading - camera_yaw,
        viewpoint=viewpoint,
        position=tuple(position),
    )
