"""A simulator of an endless level floor, in Habitat's frame."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from habitat.sims.habitat_simulator.actions import HabitatSimActions


def view_at(position, heading, colour=224, depth=256):
    """Depths are metres. What it shows depends on the pose alone, once that is rounded."""
    seed = [round(each * 20) % 2**16 for each in (*position, math.sin(heading), math.cos(heading))]
    random = np.random.RandomState(seed)
    rgb = random.randint(0, 256, (4, 4, 3)).astype(np.uint8).repeat(colour // 4, 0).repeat(colour // 4, 1)
    metres = random.uniform(0.5, 8, (4, 4, 1)).astype(np.float32).repeat(depth // 4, 0).repeat(depth // 4, 1)
    return rgb, metres


class Simulator:
    def __init__(self, config):
        self.config = config

    def set_agent_state(self, position, rotation):
        self.position, self.heading = np.float32(position), 2 * math.atan2(rotation[1], rotation[3])

    def get_agent_state(self):
        rotation = SimpleNamespace(x=0, y=math.sin(self.heading / 2), z=0, w=math.cos(self.heading / 2))
        return SimpleNamespace(position=self.position, rotation=rotation)

    def get_observations_at(self, position, rotation):
        colour, depth = self.config.RGB_SENSOR, self.config.DEPTH_SENSOR
        rgb, metres = view_at(position, 2 * math.atan2(rotation[1], rotation[3]), colour.WIDTH, depth.WIDTH)
        views = {"rgb": rgb, "depth": metres / 10 if depth.NORMALIZE_DEPTH else metres}
        return {
            name: views[name] for name in views if name.upper() + "_SENSOR" in self.config.AGENT_0.SENSORS
        }

    def step(self, action):
        if action == HabitatSimActions.MOVE_FORWARD:
            ahead = np.float32([-math.sin(self.heading), 0, -math.cos(self.heading)])
            self.position = self.position + self.config.FORWARD_STEP_SIZE * ahead
        else:
            turn = math.radians(self.config.TURN_ANGLE)
            self.heading += turn if action == HabitatSimActions.TURN_LEFT else -turn

    def geodesic_distance(self, one, other):
        return float(np.linalg.norm(np.subtract(one, other)))


@contextmanager
def make_sim(id_sim, config):
    yield Simulator(config)
