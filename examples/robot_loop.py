"""A robot's loop. Replace `Robot` with your own: this one sees noise, and only pretends to drive.

python examples/robot_loop.py localhost:50051
"""

import math
import sys

import numpy as np

from vlnse_client import Candidate, Client, DeadlineExceeded, Observation


class Robot:
    def __init__(self, feature_width: int) -> None:
        self.heading = 0.0  # in the map's frame, clockwise from +y: pi / 2 minus a ROS yaw
        self.waypoints = {"door": 0.0, "hall": math.pi / 2, "stairs": math.pi}  # their headings on the map
        self.feature_width = feature_width

    def observe(self) -> Observation:
        # Real features must come from the encoder that the members were trained on.
        panorama = np.random.default_rng().random((36, self.feature_width), np.float32)
        candidates = [
            Candidate(name, heading - self.heading, 0.0, panorama[12 + round(heading / (math.pi / 6)) % 12])
            for name, heading in self.waypoints.items()
        ]
        return Observation(self.heading, 0.0, candidates, panorama)

    def drive_to(self, waypoint: str) -> None:
        self.heading = self.waypoints[waypoint]


def main(address: str) -> None:
    with Client(address) as client, client.episode("Pass the sofa and stop at the stairs.") as episode:
        robot = Robot(client.describe().feature_width)
        for _ in range(3 * episode.max_moves):
            try:
                decision = episode.step(robot.observe(), timeout=10)
            except DeadlineExceeded:
                continue  # it counts as never sent, so look again
            print(f"step {episode.steps}: {decision.candidate or 'STOP'}, margin {decision.margin:.2f}")
            if decision.agreement <= 0.5:
                print("  The members are split. This is the moment to ask a person.")
            if decision.candidate is None:
                return
            robot.drive_to(decision.candidate)
    sys.exit("The server kept missing its deadline.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
