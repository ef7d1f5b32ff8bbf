"""One episode in the Matterport3D Simulator, with precomputed view features.

python examples/mattersim_loop.py localhost:50051 CONNECTIVITY FEATURES.tsv SCAN VIEWPOINT HEADING "Walk..."

It needs only MatterSim's batched API and the light client. For whole splits, `vlnse eval --server`
does the same with no simulator to compile.
"""

import base64
import math
import sys
from pathlib import Path

import MatterSim
import numpy as np

from vlnse_client import Candidate, Client, Observation

TURN = math.radians(30)  # between neighbouring views


def read_panoramas(path, scan):
    """(36, D) by viewpoint."""
    with Path(path).open() as file:
        rows = (line.split("\t") for line in file if line.startswith(scan + "\t"))
        return {row[1]: np.frombuffer(base64.b64decode(row[-1]), "<f4").reshape(36, -1) for row in rows}


def open_simulator(connectivity):
    sim = MatterSim.Simulator()
    sim.setNavGraphPath(connectivity)
    sim.setRenderingEnabled(False)
    sim.setCameraResolution(640, 480)
    sim.setCameraVFOV(2 * TURN)
    sim.setDiscretizedViewingAngles(True)
    sim.setBatchSize(1)
    sim.initialize()
    return sim


def place(sim, scan, viewpoint, heading, elevation):
    sim.newEpisode([scan], [viewpoint], [heading], [elevation])
    return sim.getState()[0]


def position_of(location):
    return location.x, location.y, location.z


def look_around(sim, scan, viewpoint):
    """For each neighbour: the view that it is most central in, its angles on the map, and its position."""
    sightings = []
    for view in range(36):
        state = place(sim, scan, viewpoint, view % 12 * TURN, (view // 12 - 1) * TURN)
        for there in state.navigableLocations[1:]:  # the first is where the agent stands
            heading, elevation = state.heading + there.rel_heading, state.elevation + there.rel_elevation
            off_centre = math.hypot(there.rel_heading, there.rel_elevation)
            sightings.append((off_centre, there.viewpointId, (view, heading, elevation, position_of(there))))
    return {name: sighting for _, name, sighting in sorted(sightings, reverse=True)}


def main(address, connectivity, features, scan, viewpoint, heading, instruction):
    sim, panoramas = open_simulator(connectivity), read_panoramas(features, scan)
    start = place(sim, scan, viewpoint, float(heading), 0.0)  # it snaps the heading to a view's
    heading, elevation = start.heading, start.elevation
    with Client(address) as client, client.episode(instruction, truncate=True) as episode:
        print(viewpoint, heading, elevation)
        while True:
            panorama, neighbours = panoramas[viewpoint], look_around(sim, scan, viewpoint)
            candidates = [
                Candidate(name, towards - heading, rise, panorama[view], position=position)
                for name, (view, towards, rise, position) in neighbours.items()
            ]
            here = position_of(sim.getState()[0].location)
            decision = episode.step(
                Observation(heading, elevation, candidates, panorama, viewpoint=viewpoint, position=here)
            )
            for following in decision.path:  # with a map, it may be long, and a STOP may have a way back
                view = look_around(sim, scan, viewpoint)[following][0]  # the agent arrives facing this view
                viewpoint, heading, elevation = following, view % 12 * TURN, (view // 12 - 1) * TURN
                print(viewpoint, heading, elevation)
            if decision.stop:
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
