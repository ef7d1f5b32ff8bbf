"""The robot's part of the guide, for tests/robot/test_guide.py. It prints its result as a line of JSON."""

import json
import math
import sys
from itertools import pairwise
from pathlib import Path

from stage import server, staged

from benchmarks.building import DOORS, RESOLUTION, Building
from tests.robot.simulated import SimulatedRobot
from vlnse_client.robot import Site


def door_on(path, site, number):
    """One of the doors that the route passes through, in turn."""

    def passes(door):
        solid, ends = Building(door).solid, [complex(*site.positions[id]) / RESOLUTION for id in path]
        points = (a + (b - a) * step / 100 for a, b in pairwise(ends) for step in range(100))
        return any(solid[int(point.imag), int(point.real)] for point in points)

    doors = list(filter(passes, range(len(DOORS))))
    return doors[number % len(doors)] if doors else None


def runs(stage, site, blocked):
    """Each held-out route once for each kind of instruction, from a start heading of its own."""
    entries = json.loads((site.folder / "R2R_test.json").read_text())
    routes = len({tuple(entry["path"]) for entry in entries})
    for number, entry in enumerate(entries):
        door = door_on(entry["path"], site, number // routes) if blocked else None
        if blocked and door is None:
            continue
        stage.robot.close_door(door)
        stage.robot.place(*site.positions[entry["path"][0]], math.pi / 2 - entry["heading"])
        stage.tell(entry["instructions"][number // routes])
        end = stage.outcome()
        yield {
            "state": end["state"],
            "reason": end["reason"],
            "at": end["visited"][-1],
            "goal": entry["path"][-1],
        }


def main(job, folder, camera, bundle=None, mode="auto"):
    site, robot = (
        Site.load(folder),
        SimulatedRobot(camera, camera_yaw=0.7 * (camera == "panorama"), tolerance=0.25),
    )
    if job == "survey":
        with staged(robot, site=folder) as stage:
            stage.call("survey")
            return stage.outcome(300)
    with (
        server(Path(bundle)) as running,
        staged(robot, site=folder, server=running.address, mode=mode) as stage,
    ):
        return list(runs(stage, site, blocked=job == "blocked"))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
