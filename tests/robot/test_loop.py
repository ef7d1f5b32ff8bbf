"""The loop without ROS, against a scripted server."""

import json
import math
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from tests.robot.simulated import SimulatedRobot
from tests.robot.support import Script, move
from tests.servers import wait_until
from vlnse.world.graph import load_graph
from vlnse.world.observation import VIEW_HEADINGS
from vlnse_client import Unavailable, UsageError
from vlnse_client.robot import Photo, Pilot, Settings, Site


@pytest.fixture(scope="module")
def site(site_folder):
    return Site.load(site_folder)


@pytest.fixture(scope="module")
def graph(site_folder):
    return load_graph(site_folder, "office")


@pytest.fixture
def route(graph):
    return [
        graph.viewpoints[each]
        for each in graph.shortest_path(graph.index["kitchen"], graph.index["workshop"])
    ]


def robot_at(site, waypoint, **options):
    robot = SimulatedRobot(**options)
    robot.at = (*site.positions[waypoint], 0.3)
    return robot


def followed(robot, site, script, instruction="Go.", **settings):
    pilot = Pilot(robot, site, Settings(camera=robot.camera, camera_yaw=robot.camera_yaw, **settings))
    pilot.follow(script, instruction)
    return pilot.wait(30)


def test_every_waypoint_of_a_path_is_a_goal_and_so_is_the_way_back(site, route):
    robot, script = robot_at(site, route[0]), Script(move(*route[1:4]), {"path": [route[2]]})
    status = followed(robot, site, script)
    assert (status.state, status.visited, status.confidence) == ("arrived", (*route[:4], route[2]), 0.9)
    assert [seen.viewpoint for seen in script.seen] == [route[0], route[3]]
    for (here, there), (x, y, yaw) in zip(pairwise(status.visited), robot.goals, strict=True):
        start = site.positions[here]
        assert (x, y) == site.positions[there] and yaw == pytest.approx(
            math.atan2(y - start[1], x - start[0])
        )


def test_a_forward_camera_turns_to_the_view_that_each_candidate_had_in_training(site, graph):
    robot, script = robot_at(site, "office", camera="forward", camera_yaw=0.4), Script()
    assert followed(robot, site, script).state == "arrived"
    [seen], expected = script.seen, graph.neighbours[graph.index["office"]]
    assert seen.heading == pytest.approx(math.pi / 2 - 0.3) and seen.panorama_picture is None
    for candidate, view, heading in zip(seen.candidates, expected.views, expected.headings, strict=True):
        assert math.remainder(seen.heading + candidate.heading - heading, math.tau) == pytest.approx(0)
        robot.at = (*site.positions["office"], math.pi / 2 - VIEW_HEADINGS[view] - 0.4)
        assert candidate.picture == robot.photo().picture


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"confidence": 0.4}, "low_confidence"),
        (move("lounge", confidence=None, agreement=0.25), "low_confidence"),
        (move("lounge", confidence=0.99, agreement=0.25), "low_confidence"),
        ({"stop_reason": "move_limit", "path": ["lounge"]}, "move_limit"),
        ({"stop_reason": "no_candidates"}, "no_candidates"),
        (Unavailable("gone"), "server"),
    ],
)
def test_it_stands_still_and_asks_for_a_person(site, answer, reason):
    status = followed(robot := robot_at(site, "office"), site, Script(answer))
    assert (status.state, status.reason, robot.goals) == ("needs_help", reason, [])


@pytest.mark.parametrize(
    ("last", "settings", "goals", "needed"),
    [
        (0.81, {}, 1, None),
        (0.79, {}, 1, "80%"),
        (0.79, {"false_arrivals": 0.2}, 1, None),
        (0.49, {"false_arrivals": 1}, 1, "50%"),
        (0.99, {"min_confidence": 0.3}, 0, "30%"),
        (0.10, {"min_confidence": 0}, 1, None),
    ],
)
def test_by_default_only_a_stop_is_checked_and_the_calibration_says_how(
    site, route, last, settings, goals, needed
):
    robot, script = robot_at(site, route[0]), Script(move(route[1], confidence=0.2), {"confidence": last})
    script.false_arrivals = [(100 - percent) / 200 for percent in range(101)]
    status = followed(robot, site, script, **settings)
    assert (status.state, len(robot.goals)) == ("needs_help" if needed else "arrived", goals)
    assert not needed or f"It needs {needed}" in status.message


@pytest.mark.parametrize("offset", [-0.01, 3600])
@pytest.mark.parametrize(("source", "reason"), [("pose", "stale_pose"), ("photo", "stale_picture")])
def test_nothing_from_before_the_stop_or_from_another_clock_is_sent(site, source, reason, offset):
    robot, script = robot_at(site, "office"), Script()
    robot.frozen = {source: robot.now() + offset}
    assert (followed(robot, site, script, max_age=0.2).reason, script.seen) == (reason, [])


@pytest.mark.parametrize(("door", "state"), [(0, "arrived"), (3, "needs_help")])
def test_a_blocked_way_is_still_offered_and_then_driven_round_or_reported(site, route, door, state):
    robot, script = robot_at(site, "kitchen"), Script(*map(move, route[1:]))
    robot.close_door(door)
    assert followed(robot, site, script).state == state
    assert all(
        [each.id for each in seen.candidates] == site.neighbours[seen.viewpoint] for seen in script.seen
    )


def test_a_planner_that_stops_short_or_never_ends_has_not_arrived(site, route):
    robot = robot_at(site, "kitchen")
    robot.stuck = True
    status = followed(robot, site, Script(move(route[1])), goal_timeout=0.1)
    assert (status.reason, robot.goal) == ("unreachable", None)
    robot.arrived = lambda: True
    assert "The planner stopped" in followed(robot, site, Script(move(route[1]))).message


def test_a_robot_far_from_the_graph_does_not_set_off(site):
    robot = SimulatedRobot()
    robot.at = (40.0, 0.0, 0.0)
    assert (followed(robot, site, Script()).reason, robot.goals) == ("off_graph", [])


def test_of_many_quick_instructions_only_the_last_is_followed(site, route):
    robot = robot_at(site, "kitchen")
    pilot, robot.stuck = Pilot(robot, site), True
    pilot.follow(Script(move(route[1])), "First.")
    wait_until(lambda: robot.goal)
    for number in range(20):
        pilot.follow(Script(), f"Number {number}.")
    status = pilot.wait(30)
    assert (status.state, status.instruction, robot.goal, robot.stops) == ("arrived", "Number 19.", None, 1)


def test_a_survey_goes_on_past_a_shut_door_and_the_next_adds_only_what_is_missing(site, tmp_path):
    robot = SimulatedRobot(camera_yaw=0.5)
    robot.close_door(3)
    (pilot := Pilot(robot, site, Settings(camera_yaw=0.5))).survey(tmp_path)
    assert pilot.wait(60).reason == "unreachable"
    missing = site.positions.keys() - {path.stem for path in tmp_path.glob("office/*.jpg")}
    assert missing == {id for id, (x, y) in site.positions.items() if x < 6 and y < 5.2}

    note = tmp_path / "office" / "kitchen.json"
    yaw = next(yaw for x, y, yaw in robot.goals if (x, y) == site.positions["kitchen"])
    assert math.remainder(json.loads(note.read_text())["yaw"] - yaw, math.tau) == pytest.approx(0.5)
    note.write_text(json.dumps({"yaw": 0, "waypoint": [2, 9]}))  # as if the kitchen had been moved since
    before = {path.stat().st_ino for path in tmp_path.glob("office/*.jpg") if path.stem != "kitchen"}
    robot.close_door(None)
    pilot.survey(tmp_path)
    status = pilot.wait(60)
    assert status.state == "surveyed"
    rewritten = {path.stem for path in tmp_path.glob("office/*.jpg") if path.stat().st_ino not in before}
    assert rewritten == missing | {"kitchen"}
    assert len(list(tmp_path.glob("office/*"))) == 2 * len(site.positions)


@pytest.mark.parametrize("camera", ["panorama", "forward"])
@pytest.mark.parametrize("door", [None, 0, 3])
def test_a_survey_drives_only_along_edges(site, tmp_path, camera, door):
    robot, legs = robot_at(site, "office", camera=camera), []
    robot.close_door(door)
    robot.photo, arrive = lambda: Photo(b"jpeg", robot.now()), robot.arrived
    robot.arrived = lambda: (
        legs.append((site.nearest(*robot.at[:2]), site.nearest(*robot.goal[:2]))) or arrive()
    )
    (pilot := Pilot(robot, site, Settings(camera=camera))).survey(tmp_path)
    assert pilot.wait(60).state == ("needs_help" if door == 3 else "surveyed")
    assert len(legs) >= len(site.positions) - 6
    assert all(there == here or there in site.neighbours[here] for here, there in legs)


def test_a_survey_goes_back_to_its_waypoint_from_a_blocked_edge(site, tmp_path):
    robot, start = robot_at(site, "office"), site.positions["office"]
    robot.photo, arrive = lambda: Photo(b"jpeg", robot.now()), robot.arrived

    def fails_once_halfway():
        if len(robot.goals) != 2:
            return arrive()
        robot.at, robot.goal = (*((a + b) / 2 for a, b in zip(start, robot.goal, strict=False)), 0), None
        return False

    robot.arrived = fails_once_halfway
    (pilot := Pilot(robot, site)).survey(tmp_path)
    assert pilot.wait(60).state == "surveyed" and robot.goals[2][:2] == start


def test_resuming_a_large_survey_lists_its_folder_once_and_heeds_a_cancel(site, tmp_path, monkeypatch):
    positions = {f"w{number}": (number, 0.0) for number in range(300)}
    large = replace(site, positions=positions, neighbours={id: [] for id in positions})
    (folder := tmp_path / "office").mkdir()
    for id, position in positions.items():
        (folder / f"{id}.jpg").touch()
        (folder / f"{id}.json").write_text(json.dumps({"yaw": 0, "waypoint": position}))
    listings, reads, iterdir, read_bytes = [], [], Path.iterdir, Path.read_bytes
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or iterdir(path))
    (pilot := Pilot(SimulatedRobot(), large)).survey(tmp_path)
    assert (pilot.wait(60).state, listings) == ("surveyed", [folder])
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(pilot.cancel()) or read_bytes(path))
    pilot.survey(tmp_path)
    assert (pilot.wait(60).state, len(reads)) == ("cancelled", 1)


def test_a_word_that_the_members_do_not_know_is_named_and_the_robot_stays(site):
    robot, script = SimulatedRobot(), Script(move("lounge"))
    robot.at, script.unknown_words = (
        (9.0, 6.75, 1.0),
        ["kichen"],
    )  # off the graph, which it must not even join
    status = followed(robot, site, script, "Pass the office and stop at the kichen.")
    assert (status.state, status.reason, robot.goals) == ("needs_help", "not_understood", [])
    assert status.message.startswith("It does not know 'kichen'. Did you mean kitchen?")


@pytest.mark.parametrize(
    ("instruction", "missing"),
    [
        ("Go to the bathroom.", "bathroom"),
        ("please take me to the SERVER ROOM", "server room"),
        ("Drive to the back door and stop.", "back door"),
        ("Go to the Office!", None),
        ("Go to the sofa, then turn left and wait by the window.", None),
    ],
)
def test_an_errand_to_a_place_that_the_site_lacks_is_refused_though_its_words_are_known(
    site, instruction, missing
):
    status = followed(robot_at(site, "office"), site, Script(), instruction)
    assert status.reason == (missing and "not_understood")
    assert not missing or (repr(missing) in status.message and "kitchen, library" in status.message)


def test_a_stop_in_another_room_than_the_one_asked_for_is_no_arrival(site):
    near = site.neighbours["store-room"][0]
    ends = [followed(robot_at(site, id), site, Script(), "Find the store room") for id in (near, "kitchen")]
    assert [(end.state, end.reason) for end in ends] == [("arrived", None), ("needs_help", "wrong_place")]


@pytest.mark.parametrize("circle", [(1, 0), (1, 2, 1, 0)])
def test_going_round_in_circles_asks_for_a_person(site, route, circle):
    robot, script = robot_at(site, route[0]), Script(*(move(route[each]) for each in circle * 10))
    assert (followed(robot, site, script).reason, len(robot.goals)) == ("loop", len(circle) + 2)


def test_a_wrong_turn_that_is_put_right_is_no_loop(site, route):
    script = Script(*(move(route[each]) for each in (1, 2, 1, 0, 1, 2, 3)))
    assert followed(robot_at(site, route[0]), site, script).state == "arrived"


def test_a_poll_never_takes_the_last_job_for_the_new_one(site, route):
    pilot, slow = Pilot(robot_at(site, route[0]), site), Script()
    slow.step = lambda *_: time.sleep(0.2) or Script().step(*_)
    for instruction in ("First.", "Second.", "Third."):
        pilot.follow(slow, instruction)
        assert (pilot.wait(0).instruction, pilot.wait(0).state in ("idle", "looking")) == (instruction, True)
        assert instruction == "Second." or pilot.wait(30).state == "arrived"


def test_wrong_settings_and_folders_are_named(tmp_path):
    for settings in (
        {"camera": "360"},
        {"camera_yaw": 90},
        {"min_confidence": 50},
        {"false_arrivals": 10},
        {"max_age": math.nan},
    ):
        with pytest.raises(UsageError, match=next(iter(settings))):
            Settings(**settings)
    with pytest.raises(UsageError, match="0 graphs"):
        Site.load(tmp_path)
