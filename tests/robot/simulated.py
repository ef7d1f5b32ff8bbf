"""A robot in the simulated building. Its planner jumps to any goal to which there is a way."""

import io
import math
import time

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.building import RESOLUTION, Building
from vlnse_client.robot import Photo, Pose


class SimulatedRobot:
    """It has the methods of `vlnse_client.robot.Robot`. Tests change its attributes to make things fail."""

    def __init__(self, camera="panorama", camera_yaw=0.0, tolerance=0.0):
        """It ends up to `tolerance` metres and radians from a goal. Nav2's default is 0.25 of both."""
        self.camera, self.camera_yaw, self.tolerance = camera, camera_yaw, tolerance
        self.random = np.random.default_rng(0)
        self.goal, self.goals, self.stops = None, [], 0
        self.stuck = False  # it drives for ever
        self.frozen = {}  # the time at which "pose" or "photo" stopped coming
        self.close_door(None)
        self.at = (9.0, 6.2, 0.0)

    def close_door(self, door):
        self.building, self._shot = Building(door), None
        self._parts = ndimage.label(ndimage.distance_transform_edt(~self.building.solid, RESOLUTION) > 0.2)[0]

    def now(self):
        return time.time()

    def pose(self):
        return Pose(*self.at, self.frozen.get("pose", self.now()))

    def photo(self):
        if not self._shot or self._shot[0] != self.at:
            x, y, yaw = at = self.at
            take = self.building.panorama if self.camera == "panorama" else self.building.photo
            Image.fromarray(take(x, y, yaw + self.camera_yaw)).save(file := io.BytesIO(), "JPEG", quality=85)
            self._shot = at, file.getvalue()
        return Photo(self._shot[1], self.frozen.get("photo", self.now()))

    def start_driving(self, x, y, yaw):
        self.goal = x, y, yaw
        self.goals.append(self.goal)

    def arrived(self):
        if self.stuck:
            return None
        (x, y, yaw), self.goal = self.goal, None
        if self._part(x, y) != self._part(*self.at[:2]):
            return False
        self.place(x, y, yaw, turn_only=math.dist((x, y), self.at[:2]) <= self.tolerance)
        return True

    def stop(self):
        self.goal, self.stops = None, self.stops + 1

    def place(self, x, y, yaw, turn_only=False):
        there = self.at[:2] if turn_only else None
        while there is None or not self._part(*there) or math.dist(there, (x, y)) > self.tolerance:
            there = np.add((x, y), self.random.uniform(-self.tolerance, self.tolerance, 2)).tolist()
        self.at = (*there, yaw + self.random.uniform(-self.tolerance, self.tolerance))

    def _part(self, x, y):
        return self._parts[int(y / RESOLUTION), int(x / RESOLUTION)]
