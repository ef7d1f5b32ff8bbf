import gzip
import json
import math
from decimal import Decimal

import pytest
from typer import Exit

from tests.commands import refusal, run, run_json
from tests.world.building import entry, save
from vlnse.base.errors import InputError
from vlnse.cli.commands.score import command as score
from vlnse.world.simulator import follow, start_pose
from vlnse.world.splits import load_split
from vlnse.world.trajectories import read_submission, score_trajectories, write_trajectories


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
    assert read_submission(tmp_path / "t.json", split).walks == {"1_0": [0, 1, 2, 3]}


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
        read_submission(save(tmp_path / "t.json", entries), split)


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


def test_a_test_submission_is_checked_and_gets_no_metrics(data, tmp_path, capsys):
    save(data / "R2R_test.json", [entry(1, "a"), entry(2, "b")])
    file = save(tmp_path / "t.json", [trajectory("1_0", "abf"), trajectory("2_0", "b")])
    score(file, data, "test")
    assert capsys.readouterr().out.startswith(f"{file} is a valid submission of 2 of the 2 episodes")
    score(file, data, "test", as_json=True)
    assert json.loads(capsys.readouterr().out) == {
        "episodes": 2,
        "partial": False,
        "split_episodes": 2,
        "leaderboard_faults": [],
    }
    with pytest.raises(InputError, match="jumps from a to f"):
        score(save(file, [trajectory("1_0", "af")]), data, "test")
    save(file, [trajectory("1_0", "abf")])
    assert "covers only 1 of the 2" in refusal("vlnse", "score", file, "--data", data, "--split", "test")
    save(file, [{"instr_id": "1_0", "trajectory": [["a"], ["b", "f"]]}, trajectory("2_0", "b")])
    with pytest.raises(Exit):
        score(file, data, "test")
    score(file, data, "test", out=tmp_path / "flat.json")
    assert "flat.json is a valid submission" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ([["a", 0, 0], ["a", 1, 0], ["b", 0, 0], ["f", 0, 0]], None),
        ([["a"], ["b"], ["f"]], None),
        ([["a"], ["b", "f"]], "it sees a -> b,"),
        ([["a"], [], ["b"], ["f"]], "steps that are not"),
        (["a", "b", "f"], "steps that are not"),
    ],
)
def test_what_the_leaderboard_cannot_read_is_named_and_rewritten(split, tmp_path, steps, fault):
    submission = read_submission(save(tmp_path / "t.json", [{"instr_id": "1_0", "trajectory": steps}]), split)
    assert fault in submission.form_fault if fault else submission.form_fault is None
    submission.write(tmp_path / "flat.json")
    assert json.loads((tmp_path / "flat.json").read_text()) == [
        {"instr_id": "1_0", "trajectory": [[viewpoint, math.pi / 2, 0] for viewpoint in "abf"]}
    ]


def test_json_lines_and_rxrs_layout_give_the_same_walks(data, tmp_path):
    rxr = [entry(7, "abf", instruction_id=11), entry(7, "abf", instruction_id=12)]
    split = load_split(data, str(save(tmp_path / "rxr.json", rxr)))
    for entries in (
        [trajectory("7_11", "abf"), trajectory("7_12", "ad")],
        [{"instruction_id": 11, "path": list("abf")}, {"instruction_id": 12.0, "path": list("aad")}],
    ):
        lines = "".join(json.dumps(each) + "\r\n" for each in entries).encode("utf-8-sig")
        for name, content in [("t.jsonl", lines), ("t.jsonl.gz", gzip.compress(lines))]:
            (tmp_path / name).write_bytes(content)
            submission = read_submission(tmp_path / name, split)
            assert submission.walks == {"7_11": [0, 1, 5], "7_12": [0, 3]}
            assert submission.form_fault


def test_blank_instructions_do_not_stop_scoring(data, tmp_path, capsys):
    save(data / "R2R_val.json", [entry(1, "abf", [" ", "Go."])])
    score(
        save(tmp_path / "t.json", [trajectory("1_0", "abf"), trajectory("1_1", "a")]),
        data,
        "val",
        as_json=True,
    )
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["episodes"], metrics["sr"]) == (2, 50)


@pytest.mark.parametrize(
    ("walk", "midstop", "sr", "osr", "spl"),
    [
        ("a", None, 0, 0, 0),
        ("a", "a", 0, 0, 0),
        ("abfba", "f", 100, 100, 100),
        ("abfba", None, 0, 100, 0),
        ("abfba", "b", 0, 100, 0),
        ("abf", "f", 0, 0, 0),
        ("abfbcda", "f", 100, 100, 100 * 20 / 24),
    ],
)
def test_r2r_back_needs_both_stops(data, tmp_path, walk, midstop, sr, osr, spl):
    save(data / "R2R_val.json", [entry(1, "abfba", midstop="f")])
    split, file = (
        load_split(data, "val"),
        save(tmp_path / "t.json", [trajectory("1_0", walk) | {"midstop": midstop}]),
    )
    metrics = score_trajectories(file, split)
    assert (metrics["sr"], metrics["osr"], metrics["spl"]) == pytest.approx((sr, osr, spl))
    read_submission(file, split).write(tmp_path / "again.json")
    assert score_trajectories(tmp_path / "again.json", split) == metrics


def test_r2r_back_cannot_be_won_by_a_claim_or_by_members(data, tmp_path):
    save(data / "R2R_val.json", [entry(1, "abfba", midstop="f")])
    split = load_split(data, "val")
    with pytest.raises(InputError, match="never goes there"):
        read_submission(save(tmp_path / "t.json", [trajectory("1_0", "a") | {"midstop": "f"}]), split)
    with pytest.raises(InputError, match="is R2R-Back"):
        split.require_winnable()


def test_real_trajectories_get_their_known_metrics(reference):
    split = load_split(reference / "r2r", "val_unseen")
    known = json.loads((reference / "cases/expected_metrics.json").read_text(), parse_float=Decimal)
    assert len(known) == 3
    for name, expected in known.items():
        metrics = score_trajectories(reference / "cases" / name, split)
        # Each figure must agree in every digit that was recorded.
        assert {key: Decimal(metrics[key]).quantize(value) for key, value in expected.items()} == expected
