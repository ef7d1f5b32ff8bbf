import json
import math
from dataclasses import replace

import numpy as np
import pytest

from tests.world.building import panoramas
from vlnse.world.features import open_features, write_tsv
from vlnse.world.simulator import Simulator, follow, observe, start_pose
from vlnse.world.splits import load_split


@pytest.mark.parametrize(("heading", "view"), [(0.26, 12), (0.27, 13), (6.2, 12), (-0.5, 23), (7.0, 13)])
def test_the_start_heading_snaps_to_a_column(split, graph, heading, view):
    assert start_pose(graph, replace(split.episodes[0], heading=heading)).view == view


def test_rows_of_a_batch_move_on_their_own(split, graph, tmp_path):
    write_tsv(tmp_path / "f.tsv", panoramas())
    views = {name: values for _, name, values in panoramas()}
    simulator = Simulator(split.graphs, open_features(tmp_path / "f.tsv"), split.episodes)
    simulator.move(2, simulator.observe([2])[0].ids[1:2])
    simulator.move(2, simulator.observe([2])[0].ids[2:3])
    upstairs, start = simulator.observe([2, 0])

    assert [[graph.viewpoints[p.viewpoint] for p in walk] for walk in simulator.walks] == [
        ["a"],
        ["a"],
        ["a", "d", "e"],
    ]
    assert (start.heading, start.elevation) == pytest.approx((math.pi / 2, 0))
    assert start.headings == pytest.approx([0, -math.pi / 2])
    np.testing.assert_array_equal(start.features, views["a"][[15, 12]])
    assert (upstairs.heading, upstairs.elevation) == pytest.approx((0, math.pi / 6))
    assert upstairs.elevations == pytest.approx([-math.atan2(3, 4)])
    np.testing.assert_array_equal(upstairs.features, views["e"][[6]])
    np.testing.assert_array_equal(upstairs.panorama, views["e"])


def test_poses_views_and_angles_are_those_of_the_matterport_simulator(reference, tmp_path):
    split = load_split(reference / "r2r", "val_unseen")
    numbered = np.arange(36, dtype=np.float32)[:, None]  # each view's feature is its number
    write_tsv(tmp_path / "f.tsv", ((s, v, numbered) for s in split.scans for v in split.graphs[s].viewpoints))
    features = open_features(tmp_path / "f.tsv")
    episodes = {episode.id: episode for episode in split.episodes}
    routes = [json.loads(line) for line in (reference / "parity/routes.jsonl").read_text().splitlines()]
    assert routes
    for route in routes:
        graph = split.graphs[route["scan"]]
        pose = start_pose(graph, episodes[route["instr_id"]])
        names = []
        for step in route["steps"]:
            if names:
                [pose] = follow(graph, pose, [step["viewpoint"]])
            seen = observe(graph, features, pose)
            names = [graph.viewpoints[v] for v in graph.neighbours[pose.viewpoint].viewpoints]
            assert graph.viewpoints[pose.viewpoint] == step["viewpoint"]
            assert (seen.heading, seen.elevation) == pytest.approx(
                (step["heading"], step["elevation"]), abs=1e-6
            )
            assert sorted(names) == sorted(candidate["viewpoint"] for candidate in step["candidates"])
            for candidate in step["candidates"]:
                place = names.index(candidate["viewpoint"])
                assert seen.features[place, 0] == candidate["view"]
                assert abs(math.remainder(seen.headings[place] - candidate["heading"], math.tau)) < 1e-3
                assert abs(seen.elevations[place] - candidate["elevation"]) < 1e-3
