"""A question and its answer over real DDS. tests/understanding/test_site_bundles.py runs this."""

import os

from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage
from stage import server, staged
from std_msgs.msg import Int32

from benchmarks.building import ROOMS
from benchmarks.servers import wait_until
from tests.robot.simulated import SimulatedRobot

SITE = os.environ["SITE"]


def test_one_message_answers_a_question():
    robot, photos = SimulatedRobot(), []
    with server(f"{SITE}/best.bundle") as running, staged(robot, site=SITE, server=running.address) as stage:
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        stage.node.create_subscription(CompressedImage, "vlnse/choice_2/compressed", photos.append, latched)
        answers = stage.node.create_publisher(Int32, "vlnse/choose", 10)
        stage.tell("Go to the kitchen or the library.")
        asked = stage.outcome()
        assert (asked["reason"], robot.goals) == ("unsure", [])
        assert [each["label"] for each in asked["choices"]] == ["kitchen", "library"]
        wait_until(lambda: photos and answers.get_subscription_count())
        assert bytes(photos[0].data[:2]) == b"\xff\xd8"

        stage.states.clear()
        for number in (7, 2):  # the first is ignored
            answers.publish(Int32(data=number))
        assert stage.outcome()["state"] == "arrived"
        assert [goal[:2] for goal in robot.goals] == [ROOMS["library"]]
        wait_until(lambda: not photos[-1].data)
