import json
import math
from decimal import Decimal

import pytest

from tests.commands import refusal, run, run_json
from tests.world.building import entry, save
from vlnse.base.errors import InputError
from vlnse.world.simulator import follow, start_pose
from vlnse.world.splits import load_split
from vlnse.world.trajectories import read_walks, score_trajectories, write_trajectories


def trajectory(instr_id, viewpoints):
    return {"instr_id": instr_id, "trajectory": [[viewpoint, 0.0, 0] for viewpoint in viewpoints]}


@pytest.mark.parametrize(
    "steps",
    [
        [["a", 1.5, 0], ["b", 1.5, 0], ["c", 0, 0], ["d", 0, 0]],
        [["a", 0, 0], ["a", 0.5, 0], ["b", 0.5, 0], ["c", 0, 0], ["d", 0, 0], ["d", 0, 0.5]],
        [["a"], [], ["b", "c", "d"], []],
        ["a", "b", "c", "d"],
    ],
)
def test_every_form_gives_the_same_walk(split, tmp_path, steps):
    text = json.dumps([{"instr_id": "1_0", "trajectory": steps, "details": {}}], indent=1)
    (tmp_path / "t.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_walks(tmp_path / "t.json", split) == {"1_0": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([trajectory("1_0", "af")], "episode 1_0 jumps from a to f"),
        ([trajectory("1_0", "bf")], "episode 1_0 starts at b"),
        ([trajectory("1_0", "")], "episode 1_0 has an empty trajectory"),
        ([trajectory("1_0", ["a", "hidden"])], "episode 1_0 visits hidden"),
        ([trajectory("1_0", "a")] * 2, "episode 1_0 appears more than once"),
        ([trajectory(7, "a")], "episode 7 is not in split val"),
        ([{"instr_id": "1_0", "trajectory": [[0, 1, 2]]}], "valid string"),
        ([entry(1, "ab")], "instr_id: Field required"),
        ([], "holds no trajectories"),
    ],
)
def test_what_the_leaderboard_rejects_is_named(split, tmp_path, entries, message):
    with pytest.raises(InputError, match=message):
        read_walks(save(tmp_path / "t.json", entries), split)


def test_written_trajectories_are_scored(data, split, graph, tmp_path):
    walks = [[start_pose(graph, episode)] for episode in split.episodes]
    for candidate in (1, 2):
        there = graph.neighbours[walks[2][-1].viewpoint].viewpoints[candidate]
        walks[2] += follow(graph, walks[2][-1], [graph.viewpoints[there]])
    write_trajectories(tmp_path / "t.json", split, walks)
    assert json.loads((tmp_path / "t.json").read_text())[2] == {
        "instr_id": "2_0",
        "trajectory": [["a", math.pi / 2, 0], ["d", 0, 0], ["e", 0, math.pi / 6]],
    }
    metrics = run_json("vlnse", "score", tmp_path / "t.json", "--data", data, "--split", "val")
    assert (metrics["episodes"], metrics["partial"]) == (3, False)
    assert (metrics["sr"], metrics["tl"], metrics["ne"]) == pytest.approx((100 / 3, 7 / 3, 20 / 3))


def test_a_partial_file_says_so_beside_its_metrics(data, tmp_path):
    arguments = [
        "score",
        save(tmp_path / "t.json", [trajectory("1_1", "abf")]),
        "--data",
        data,
        "--split",
        "val",
    ]
    warning, labels, values = run("vlnse", *arguments).stdout.splitlines()
    assert warning.startswith("PARTIAL RESULT: the file covers only 1 of the 3 episodes")
    assert "SPL %" in labels
    assert values.split() == ["1", "10.00", "0.00", *["100.00"] * 6]
    result = run("vlnse", *arguments, "--json")
    assert "PARTIAL RESULT" in result.stderr
    assert json.loads(result.stdout)["partial"] is True


def test_a_split_without_goals_is_not_scored(data, tmp_path):
    save(data / "R2R_test.json", [entry(1, "a")])
    file = save(tmp_path / "t.json", [trajectory("1_0", "a")])
    assert "test has no goals" in refusal("vlnse", "score", file, "--data", data, "--split", "test")


def test_real_trajectories_get_their_known_metrics(reference):
    split = load_split(reference / "r2r", "val_unseen")
    known = json.loads((reference / "cases/expected_metrics.json").read_text(), parse_float=Decimal)
    assert len(known) == 3
    for name, expected in known.items():
        metrics = score_trajectories(reference / "cases" / name, split)
        # Each figure must agree in every digit that was recorded.
        assert {key: Decimal(metrics[key]).quantize(value) for key, value in expected.items()} == expected
