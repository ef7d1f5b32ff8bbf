"""As much of MatterSim's API as the example uses, for the house in tests/world/building.py."""

import math
from types import SimpleNamespace

from tests.world.building import EDGES, POSITIONS, VIEWPOINTS

TURN = math.pi / 6
HALF_FIELD = math.radians(40)


def location(name, **angles):
    return SimpleNamespace(viewpointId=name, **dict(zip("xyz", POSITIONS[name], strict=True)), **angles)


class Simulator:
    def __getattr__(self, name):
        assert name == "initialize" or name.startswith("set")
        return lambda *_: None

    def newEpisode(self, scans, viewpoints, headings, elevations):
        [here] = viewpoints
        heading, elevation = round(headings[0] / TURN) % 12 * TURN, round(elevations[0] / TURN) * TURN
        visible = [location(here)]
        for there in (name for name in VIEWPOINTS if frozenset((here, name)) in EDGES):
            dx, dy, dz = (end - start for start, end in zip(POSITIONS[here], POSITIONS[there], strict=True))
            aside = math.remainder(math.atan2(dx, dy) - heading, math.tau)
            above = math.atan2(dz, math.hypot(dx, dy)) - elevation
            if abs(aside) < HALF_FIELD:
                visible.append(location(there, rel_heading=aside, rel_elevation=above))
        self.state = SimpleNamespace(
            heading=heading, elevation=elevation, location=visible[0], navigableLocations=visible
        )

    def getState(self):
        return [self.state]
