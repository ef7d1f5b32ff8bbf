"""The node over real DDS, with a real server. tests/robot/test_ros.py runs these."""

import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import rclpy
from PIL import Image
from rclpy.action import CancelResponse
from rclpy.qos import ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs import msg as sensor
from stage import node_command, server, staged
from visualization_msgs.msg import MarkerArray

from benchmarks.servers import wait_until
from tests.robot.simulated import SimulatedRobot
from vlnse_client.robot import Site
from vlnse_ros.camera import Camera, picture_of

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
        shared.failure, shared.cancel_response = {}, CancelResponse.ACCEPT
        robot.close_door(None)
        return shared

    def test_it_drives_the_decisions_and_shows_them(self, stage):
        stage.tell("Go past the kitchen.")
        end = stage.outcome()
        assert end["state"] == "arrived" or end["reason"] in ("move_limit", "loop"), (
            end
        )  # the weights are seeded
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
        for number, instruction in enumerate(["Go past the kitchen.", "Go past the stairs."]):
            stage.tell(instruction)
            wait_until(lambda number=number: len(stage.robot.goals) > number)
            assert stage.robot.stops == number
        stage.call("cancel")
        assert stage.outcome().items() >= {"state": "cancelled", "instruction": "Go past the stairs."}.items()
        assert (stage.robot.stops, stage.robot.goal) == (2, None)

    def test_a_goal_that_is_accepted_after_the_cancel_is_cancelled_too(self, stage):
        stage.robot.stuck, stage.seconds_to_accept = True, 0.5
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.latest["asked"])
        stage.call("cancel")
        assert stage.outcome()["state"] == "cancelled"
        assert (stage.robot.stops, stage.robot.goal) == (1, None)

    def test_a_pose_that_stops_coming_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.robot.frozen = {"pose": 0}
        assert (stage.outcome()["reason"], stage.robot.goal) == ("stale_pose", None)

    def test_a_camera_that_stops_asks_for_a_person(self, stage):
        stage.robot.frozen = {"photo": 0}
        stage.tell("Go past the kitchen.")
        assert stage.outcome()["reason"] == "stale_picture"

    def test_a_nav2_that_is_not_active_is_no_blocked_way(self, stage):
        stage.accepting = False
        stage.tell("Go past the kitchen.")
        end = stage.outcome()
        assert end["reason"] == "error" and "until it is active" in end["message"]

    def test_the_error_of_an_aborted_goal_is_passed_on(self, stage):
        stage.robot.at, stage.failure = (0.0, 0.0, 0.0), {"error_code": 205, "error_msg": "Start occupied"}
        stage.tell("Go past the kitchen.")
        end = stage.outcome()
        assert (end["reason"], end["message"]) == (
            "unreachable",
            "Nav2 gave up, with error 205: Start occupied.",
        )

    def test_a_word_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.tell("Stop!")
        wait_until(lambda: stage.states and stage.states[-1]["instruction"] == "Stop!")
        assert (stage.outcome()["state"], stage.robot.goal, len(stage.robot.goals)) == ("cancelled", None, 1)

    def test_a_pose_that_is_not_a_number_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.robot.frozen, stage.robot.at = {"photo": 0}, (*ASTRAY[:2], math.nan)
        assert (stage.outcome()["reason"], stage.robot.goal) == ("stale_pose", None)

    def test_a_goal_that_a_restarted_nav2_has_lost_can_be_cancelled(self, stage):
        stage.robot.stuck = True
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.restart_nav2()
        stage.call("cancel")
        assert stage.outcome()["state"] == "cancelled"

    def test_ending_the_node_stops_the_robot(self, stage):
        stage.robot.stuck = True
        stage.tell("Go past the kitchen.")
        wait_until(lambda: stage.robot.goal)
        stage.process.send_signal(signal.SIGINT)
        assert (stage.process.wait(15), stage.robot.goal) == (0, None)


def test_a_robot_of_a_fleet_asks_for_a_person_before_any_move_if_its_confidence_is_low(running):
    robot = SimulatedRobot()
    robot.at = (*SITE.positions["office"], 0.0)
    servers = f"[::1]:1,{running.address}"  # as YAML, this would be a broken list
    with staged(robot, site=SITE.folder, server=servers, namespace="robot2", min_confidence=0.6) as stage:
        wait_until(lambda: "confidence" in stage.latest)
        assert math.isnan(stage.latest["confidence"].data)
        stage.tell("Go past the kitchen.")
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
        stage.tell("Go past the kitchen.")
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


def test_large_pictures_come_through_from_either_kind_of_publisher():
    rclpy.init()
    node = rclpy.create_node("camera")
    camera = Camera(node, "large/compressed")
    try:
        for reliability, size in (
            (ReliabilityPolicy.RELIABLE, 4_000_000),
            (ReliabilityPolicy.BEST_EFFORT, 1000),
        ):
            script = Path(__file__).with_name("publish.py")
            with subprocess.Popen([sys.executable, script, reliability.name, str(size)]) as publisher:
                numbers, deadline = set(), time.monotonic() + 30
                while len(numbers) < 10 and time.monotonic() < deadline:
                    rclpy.spin_once(node, timeout_sec=0.1)
                    if camera.latest and len(camera.latest.data) == size:
                        numbers.add(camera.latest.header.stamp.sec)
                publisher.terminate()
            assert len(numbers) == 10
    finally:
        node.destroy_node()
        rclpy.shutdown()


@pytest.mark.parametrize(("encoding", "order"), [("yuv422_yuy2", [0, 1, 2, 3]), ("yuv422", [1, 0, 3, 2])])
def test_a_webcam_s_yuv_becomes_rgb(encoding, order):
    """Colour bars, with their values in ITU-R BT.601, and then a black pixel beside a white one."""
    pairs = np.array(
        [[81, 90, 81, 240], [145, 54, 145, 34], [41, 240, 41, 110], [16, 128, 235, 128]], np.uint8
    )
    data = pairs[:, order].tobytes() + b"padding"
    image = sensor.Image(height=2, width=8, step=len(data), encoding=encoding, data=2 * data)
    expected = [*np.repeat(255 * np.eye(3), 2, 0), (0, 0, 0), (255, 255, 255)]
    np.testing.assert_allclose(picture_of(image), [expected, expected], atol=2)
