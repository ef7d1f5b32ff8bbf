"""A robot's loop. Replace `Robot` with your own: this one sees noise, and only pretends to drive.

python examples/robot_loop.py localhost:50051
"""

import json
import math
import sys

import numpy as np

from vlnse_client import Candidate, Client, DeadlineExceeded, Description, Observation

# Waypoints, as (x, y, z) in metres in the map's frame, and where the robot can drive from each.
POSITIONS = {"hall": (0, 0, 0), "door": (0, 2, 0), "sofa": (2, 0, 0), "stairs": (4, 1, 0)}
NEIGHBOURS = {"hall": ["door", "sofa"], "door": ["hall"], "sofa": ["hall", "stairs"], "stairs": ["sofa"]}


class Robot:
    def __init__(self, described: Description) -> None:
        self.waypoint = "hall"
        self.heading = 0.0  # in the map's frame, clockwise from +y: pi / 2 minus a ROS yaw
        scale = json.loads(described.features_identity).get("scale")
        self.noise_size, self.feature_width = scale["typical"] if scale else 0.01, described.feature_width

    def observe(self) -> Observation:
        # Real features must come from the encoder that the members were trained on.
        panorama = np.random.default_rng().normal(0, self.noise_size, (36, self.feature_width))
        # A candidate without features of its own is shown by the nearest view of the panorama.
        candidates = [
            Candidate(name, self.heading_to(name) - self.heading, 0.0, position=POSITIONS[name])
            for name in NEIGHBOURS[self.waypoint]
        ]
        # Members that keep a history or a map need the viewpoint and positions. The others ignore them.
        return Observation(
            self.heading,
            0.0,
            candidates,
            panorama,
            viewpoint=self.waypoint,
            position=POSITIONS[self.waypoint],
        )

    def heading_to(self, waypoint: str) -> float:
        (x, y, _), (to_x, to_y, _) = POSITIONS[self.waypoint], POSITIONS[waypoint]
        return math.atan2(to_x - x, to_y - y)

    def drive_to(self, waypoint: str) -> None:
        print(f"  driving from {self.waypoint} to {waypoint}")
        self.heading, self.waypoint = self.heading_to(waypoint), waypoint


def main(address: str) -> None:
    with Client(address) as client, client.episode("Pass the sofa and stop at the stairs.") as episode:
        robot = Robot(client.describe())
        for _ in range(3 * episode.max_moves):
            try:
                decision = episode.step(robot.observe(), timeout=10)
            except DeadlineExceeded:
                continue  # it counts as never sent, so look again
            print(f"step {episode.steps}: {decision.candidate or 'STOP'}, margin {decision.margin:.2f}")
            if decision.agreement <= 0.5:
                print("  The members are split. This is the moment to ask a person.")
            for waypoint in decision.path:  # with a map, it may be long, and a STOP may have a way back
                robot.drive_to(waypoint)
            if decision.stop:
                return
    sys.exit("The server kept missing its deadline.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
