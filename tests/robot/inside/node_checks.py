"""The node over real DDS, with a real server. tests/robot/test_ros.py runs these."""

import io
import json
import math
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rclpy.serialization import deserialize_message
from stage import node_command, server, staged
from visualization_msgs.msg import MarkerArray

from benchmarks.servers import wait_until
from tests.robot.simulated import SimulatedRobot
from vlnse_client.robot import Site

SITE = Site.load(os.environ["SITE"])
ASTRAY = (9.0, 6.75, 1.0)  # off the graph, so that every instruction begins with a goal


@pytest.fixture(scope="module")
def running():
    with server(os.environ["BUNDLE"]) as running:
        yield running


@pytest.fixture(scope="class")
def shared(running):
    with staged(
        SimulatedRobot(), site=SITE.folder, server=running.address, min_confidence=0, max_age=1
    ) as each:
        yield each


class TestOneNode:
    @pytest.fixture
    def stage(self, shared):
        robot = shared.robot
        robot.at, robot.stuck, robot.frozen, robot.goals, robot.stops = ASTRAY, False, {}, [], 0
        shared.accepting, shared.seconds_to_accept, shared.latest["asked"] = True, 0, False
        return shared

    def test_it_drives_the_decisions_and_shows_them(self, stage):
        stage.tell("Walk to the kitchen.")
        end = stage.outcome()
        assert end["state"] == "arrived" or end["reason"] == "move_limit", end  # the weights are seeded
        assert len(end["visited"]) > 1
        assert [goal[:2] for goal in stage.robot.goals] == [SITE.positions[id] for id in end["visited"]]
        wait_until(lambda: stage.latest["confidence"].data == 0.5)  # this bundle is always half sure

        def shown():
            markers = deserialize_message(stage.latest["markers"], MarkerArray).markers
            return {marker.ns: [(point.x, point.y) for point in marker.points] for marker in markers}

        wait_until(lambda: shown()["visited"] == [SITE.positions[id] for id in end["visited"]])
        assert len(shown()["edges"]) == sum(map(len, SITE.neighbours.values()))

    def test_a_new_instruction_replaces_the_old_and_cancel_stops_the_robot(self, stage):
        stage.robot.stuck = True
        for number, instruction in enumerate(["Walk to the kitchen.", "Walk to the office."]):
            stage.tell(instruction)
            wait_until(lambda number=number: len(stage.robot.goals) > number)
            assert stage.robot.stops == number
        stage.call("cancel")
        assert stage.outcome().items() >= {"state": "cancelled", "instruction": "Walk to the office."}.items()
        assert (stage.robot.stops, stage.robot.goal) == (2, None)

    def test_a_goal_that_is_accepted_after_the_cancel_is_cancelled_too(self, stage):
        stage.robot.stuck, stage.seconds_to_accept = True, 0.5
        stage.tell("Walk to the kitchen.")
        wait_until(lambda: stage.latest["asked"])
        stage.call("cancel")
        assert stage.outcome()["state"] == "cancelled"
        assert (stage.robot.stops, stage.robot.goal) == (1, None)

    def test_a_pose_that_stops_coming_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Walk to the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.robot.frozen = {"pose": 0}
        assert (stage.outcome()["reason"], stage.robot.goal) == ("stale_pose", None)

    def test_a_camera_that_stops_asks_for_a_person(self, stage):
        stage.robot.frozen = {"photo": 0}
        stage.tell("Walk to the kitchen.")
        assert stage.outcome()["reason"] == "stale_picture"

    def test_a_rejected_goal_asks_for_a_person(self, stage):
        stage.accepting = False
        stage.tell("Walk to the kitchen.")
        assert stage.outcome()["reason"] == "unreachable"

    def test_ending_the_node_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Walk to the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.process.send_signal(signal.SIGINT)
        assert (stage.process.wait(15), stage.robot.goal) == (0, None)


def test_low_confidence_asks_for_a_person_before_any_move(running):
    robot = SimulatedRobot()
    robot.at = (*SITE.positions["office"], 0.0)
    with staged(robot, site=SITE.folder, server=running.address, min_confidence=0.6) as stage:
        wait_until(lambda: "confidence" in stage.latest)
        assert math.isnan(stage.latest["confidence"].data)
        stage.tell("Walk to the kitchen.")
        end = stage.outcome()
    assert (end["reason"], end["confidence"], robot.goals) == ("low_confidence", 0.5, [])
    assert "only 50%" in end["message"] and end["episode"]


def test_a_survey_from_raw_images_needs_no_server_but_an_instruction_does(running, tmp_path):
    running.stop()
    shutil.copytree(SITE.folder / "connectivity", tmp_path / "connectivity")
    robot = SimulatedRobot(camera_yaw=1.0)
    robot.close_door(3)  # the workshop's only one, so Nav2 aborts its goals
    topics = {"image_topic": "camera/image_raw", "pose_topic": "pose"}
    with staged(robot, site=tmp_path, server=running.address, server_timeout=1, **topics) as stage:
        stage.call("survey")
        assert "workshop" in stage.outcome()["message"]
        stage.tell("Walk to the kitchen.")
        assert stage.outcome()["reason"] == "server"
    yaw = json.loads(Path(tmp_path / "photos" / "office" / "kitchen.json").read_text())["yaw"]
    robot.at = (*SITE.positions["kitchen"], yaw - 1.0)
    saved, expected = tmp_path / "photos" / "office" / "kitchen.png", io.BytesIO(robot.photo().picture)
    assert np.abs(np.subtract(Image.open(saved), Image.open(expected), dtype=int)).mean() < 1


def test_a_wrong_parameter_gets_one_clear_line():
    result = subprocess.run(
        node_command(site=SITE.folder, camera=360), capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1 and "Give panorama" in result.stderr and "Traceback" not in result.stderr
