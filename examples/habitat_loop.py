"""Walks R2R-CE in Habitat under a served ETPNav. It prints the metrics, and writes a submission.

    python -m grpc_tools.protoc -I proto --python_out=. proto/navigator.proto
    PYTHONPATH=. python habitat_loop.py localhost:50051 val_unseen.json.gz data/scene_datasets submission.json

It is for habitat-lab 0.1.7 on Python 3.6, so it uses gRPC and the proto file, and not vlnse_client. It was
checked against habitat-lab's source, and has NOT run in Habitat.

Habitat's y is up, and its headings turn anticlockwise from -z. Ours are (x, -z, y), and minus theirs.
"""

import gzip
import json
import math
import queue
import struct
import sys
import zlib
from pathlib import Path

import grpc
import habitat
import navigator_pb2 as wire
import numpy as np
from habitat.sims import make_sim
from habitat.sims.habitat_simulator.actions import HabitatSimActions

TURN_DEGREES, FORWARD_METRES, SUCCESS_METRES = 15, 0.25, 3.0
MOST_POSITIONS = 500  # that the leaderboard takes for an episode


def simulator_settings(scene):
    """R2R-CE's agent. Its size, its cameras' height and its sliding along walls are Habitat's defaults."""
    settings = habitat.get_config().SIMULATOR
    settings.defrost()
    settings.SCENE = scene
    settings.TURN_ANGLE, settings.FORWARD_STEP_SIZE = TURN_DEGREES, FORWARD_METRES
    settings.AGENT_0.SENSORS = ["RGB_SENSOR", "DEPTH_SENSOR"]
    for sensor, side in ((settings.RGB_SENSOR, 224), (settings.DEPTH_SENSOR, 256)):
        sensor.WIDTH, sensor.HEIGHT, sensor.HFOV = side, side, 90
    settings.DEPTH_SENSOR.NORMALIZE_DEPTH = False  # the server takes metres
    settings.freeze()
    return settings


def pose(sim):
    """In Habitat's frame, with the heading within pi either way."""
    state = sim.get_agent_state()
    heading = 2 * math.atan2(state.rotation.y, state.rotation.w)
    return state.position.tolist(), math.atan2(math.sin(heading), math.cos(heading))


def png(pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def observe(sim):
    """One pair of cameras is turned twelve times, so that a small move renders one view and not twelve."""
    (x, y, z), heading = pose(sim)
    halves = [(heading - view * math.pi / 6) / 2 for view in range(12)]  # ahead, and then clockwise
    seen, depths = wire.Observation(heading=-heading, position=wire.Position(x=x, y=-z, z=y)), []
    for half in halves:
        view = sim.get_observations_at([x, y, z], [0, math.sin(half), 0, math.cos(half)])
        seen.ring.append(png(view["rgb"]))
        depths.append(view["depth"].astype("<f4").tobytes())
    seen.depths = b"".join(depths)
    return seen


def drive(sim, route, walk):
    """The authors' controller: for each leg, turn to face its end, and then go forwards."""
    for goal in route:
        (x, _, z), heading = pose(sim)
        across, along = goal.x - x, goal.y + z
        degrees = math.degrees(math.atan2(-across, along) - heading) % 360
        turns = round(degrees / TURN_DEGREES)
        turns -= 360 // TURN_DEGREES * (turns * TURN_DEGREES > 180)
        for _ in range(abs(turns)):
            sim.step(HabitatSimActions.TURN_LEFT if turns > 0 else HabitatSimActions.TURN_RIGHT)
        for _ in range(int(math.hypot(across, along) // FORWARD_METRES)):
            sim.step(HabitatSimActions.MOVE_FORWARD)
            position, heading = pose(sim)
            if position != walk[-1]["position"]:
                walk.append({"position": position, "heading": heading, "stop": False})


def navigate(channel, sim, episode):
    """Returns the start, and each position that the agent then reached."""
    requests = queue.Queue()
    replies = channel.stream_stream(
        "/vlnse.v1.Navigator/Navigate", wire.Request.SerializeToString, wire.Reply.FromString
    )(iter(requests.get, None))

    def ask(**request):
        requests.put(wire.Request(**request))
        return next(reply for reply in replies if not reply.HasField("working"))

    sim.set_agent_state(episode["start_position"], episode["start_rotation"])
    position, heading = pose(sim)
    walk, attempted = [{"position": position, "heading": heading, "stop": False}], ""
    try:
        text, name = episode["instruction"]["instruction_text"], str(episode["episode_id"])
        ask(
            start=wire.Start(
                instruction=text, episode_id=name, truncate=True, allow_unfamiliar=True, wait=True
            )
        )
        while not walk[-1]["stop"]:
            seen = observe(sim)
            seen.attempted = attempted
            reply = ask(step=wire.Step(observation=seen))
            if reply.HasField("refusal") and attempted:  # it may have slid far along a wall
                seen.attempted = ""
                reply = ask(step=wire.Step(observation=seen))
            if reply.HasField("refusal"):  # such as where the building's mesh is missing all around
                print(f"Episode {name} stops early: {reply.refusal.message}", file=sys.stderr)
            drive(sim, reply.decision.route, walk)
            attempted = reply.decision.candidate
            walk[-1]["stop"] = not attempted
    finally:
        requests.put(None)
    return walk


def score(sim, walk, goal):
    positions = [each["position"] for each in walk]
    gaps = [sim.geodesic_distance(each, goal) for each in positions]
    length, success = np.linalg.norm(np.diff(positions, axis=0), axis=1).sum(), gaps[-1] <= SUCCESS_METRES
    return {
        "tl": length,
        "ne": gaps[-1],
        "sr": 100 * success,
        "osr": 100 * (min(gaps) <= SUCCESS_METRES),
        "spl": 100 * success * gaps[0] / max(gaps[0], length),
    }


def main(address, episodes_file, scenes, out):
    if Path(out).exists():
        sys.exit(f"{out} exists. Name another file for the submission.")
    with gzip.open(episodes_file, "rt", encoding="utf-8") as file:
        episodes = json.load(file)["episodes"]
    submission, scores = {}, []
    with grpc.insecure_channel(address) as channel:
        for scene in sorted({each["scene_id"] for each in episodes}):
            settings = simulator_settings(str(Path(scenes, scene)))
            with make_sim(settings.TYPE, config=settings) as sim:
                for episode in (each for each in episodes if each["scene_id"] == scene):
                    walk = navigate(channel, sim, episode)
                    if episode.get("goals"):  # the test split has none
                        scores.append(score(sim, walk, episode["goals"][0]["position"]))
                    *kept, last = walk[:MOST_POSITIONS]
                    submission[str(episode["episode_id"])] = [*kept, dict(last, stop=True)]
    Path(out).write_text(json.dumps(submission))
    means = {key: float(np.mean([each[key] for each in scores])) for key in (scores or [{}])[0]}
    print(json.dumps(dict(means, episodes=len(submission))))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
