"""From generated photos, through the commands, to a robot that sends nothing but pictures and poses."""

import math
import os
from itertools import product

import numpy as np
import pytest
from PIL import Image

from tests.commands import run, run_json
from tests.core.authors import write_ensemble
from tests.pictures.support import direction, panorama_directions, write_colour_encoder
from tests.servers import serving
from vlnse.demo.houses import FURNITURE, write_world
from vlnse.members.snapshot import snapshots_of
from vlnse.world.graph import load_graph
from vlnse.world.splits import load_split
from vlnse_client import Client, observation_from_pose

HUES = np.array([*product((-(3**-0.5), 3**-0.5), repeat=3), (1, 0, 0), (-1, 0, 0)])  # unit vectors from grey
COLOURS = dict(zip(FURNITURE, 127.5 + 127.5 * HUES, strict=True))
HOUSES, UNSEEN = 44, 4


def photograph(graph, room, heading, random):
    """The floor has this room's colour, and each door the next room's."""
    rays = panorama_directions(192, heading)
    pixels = np.full(rays.shape, 128.0)
    pixels[rays[..., 2] < -0.33] = COLOURS[graph.viewpoints[room]]
    doors = graph.neighbours[room]
    for other, towards in zip(doors.viewpoints, doors.headings, strict=True):
        pixels[rays @ direction(towards, 0.0) > math.cos(0.33)] = COLOURS[graph.viewpoints[other]]
    return (pixels + random.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)


def follows_route(client, graph, task, random, declared=True):
    """Its camera is mounted at an angle of its own, and turns with it.

    Every room must be right. These houses are so small that a blind walk of the right length ends at the
    goal 40% of the time, and so arriving says too little about the pictures.
    """
    rooms = [task.path[0]]
    room, heading, mount = graph.index[task.path[0]], task.heading, random.uniform(-math.pi, math.pi)
    with client.episode(task.instruction) as episode:
        while True:
            yaw = math.pi / 2 - heading
            seen = observation_from_pose(
                graph.positions[room],
                (0, 0, math.sin(yaw / 2), math.cos(yaw / 2)),
                {
                    graph.viewpoints[other]: graph.positions[other]
                    for other in graph.neighbours[room].viewpoints
                },
                photograph(graph, room, heading - mount, random),
                camera_yaw=mount if declared else 0.0,
            )
            decision = episode.step(seen, timeout=300)
            if decision.stop:
                return rooms == list(task.path)
            rooms.append(decision.candidate)
            room, heading = (
                graph.index[decision.candidate],
                heading + seen.candidates[decision.choice].heading,
            )


@pytest.mark.slow
def test_a_model_trained_on_pictures_navigates_from_pictures_alone(tmp_path):
    encoder_folder = write_colour_encoder(tmp_path / "encoder", HUES, least=0.65)
    data, random = write_world(tmp_path, HOUSES, UNSEEN).data, np.random.default_rng(0)
    for number in range(HOUSES + UNSEEN):
        graph = load_graph(data, f"house{number:03}")
        (scan := tmp_path / "photos" / graph.scan).mkdir(parents=True)
        for room, name in enumerate(graph.viewpoints):
            Image.fromarray(photograph(graph, room, 0.0, random)).save(scan / f"{name}.jpg", quality=90)

    features, out, env = tmp_path / "views.hdf5", tmp_path / "run", os.environ | {"OMP_NUM_THREADS": "1"}
    made = run_json(
        "vlnse", "features", tmp_path / "photos", "--encoder", encoder_folder, "--out", features, env=env
    )
    assert made["viewpoints"] == (HOUSES + UNSEEN) * 9
    sources = ("--data", data, "--features", features, "--val-split", "val_seen")
    run("vlnse", "train", "--arch", "prevalent", "--preset", "tiny", *sources, "--out", out, env=env)
    ensemble = write_ensemble(tmp_path, *map(str, snapshots_of(out)[-2:]))
    assert (
        "takes pictures" in run("vlnse-export", "--ensemble", ensemble, "--out", tmp_path / "bundle").stdout
    )

    unseen = load_split(data, "val_unseen")
    with serving(tmp_path / "bundle") as server, Client(server.address) as client:
        success, misled = (
            np.mean(
                [follows_route(client, unseen.graphs[t.scan], t, random, declared) for t in unseen.episodes]
            )
            for declared in (True, False)
        )
    print(f"success {success:.0%} of {len(unseen.episodes)}, and {misled:.0%} with a false camera_yaw")
    assert success >= 0.8
    assert misled <= success / 2
