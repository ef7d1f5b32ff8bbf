"""The node: instructions and services in, state out. `vlnse_client.robot` makes every choice."""

from __future__ import annotations

import json
import math
import signal
import sys
import threading
from dataclasses import asdict
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Float32, Int32, String
from std_srvs.srv import Trigger
from visualization_msgs.msg import MarkerArray

from vlnse_client import Client, UsageError
from vlnse_client.robot import Pilot, Settings, Site, Status
from vlnse_ros.markers import markers
from vlnse_ros.nav2_robot import Nav2Robot

_SOURCES = {
    "image_topic": "camera/image_raw/compressed",
    "pose_topic": "tf",
    "map_frame": "map",
    "base_frame": "base_link",
}
_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Navigator:
    def __init__(self, node: Node) -> None:
        self._node = node
        site = Site.load(self._parameter("site", "."))
        settings = Settings(
            **{name: self._parameter(name, value) for name, value in asdict(Settings()).items()}
        )
        sources = {name: self._parameter(name, value) for name, value in _SOURCES.items()}
        self._frame = sources["map_frame"]
        self.client = Client(
            self._parameter("server", "localhost:50051"), model=self._parameter("model", "") or None
        )
        self.pilot = Pilot(Nav2Robot(node, **sources), site, settings, self._publish)

        self._state = node.create_publisher(String, "~/state", _LATCHED)
        self._confidence = node.create_publisher(Float32, "~/confidence", _LATCHED)
        self._markers = node.create_publisher(MarkerArray, "~/markers", _LATCHED)
        self._photos = [
            node.create_publisher(CompressedImage, f"~/choice_{number}/compressed", _LATCHED)
            for number in (1, 2, 3)
        ]
        self._choices = node.create_subscription(Int32, "~/choose", self._choose, 10)
        self._instructions = node.create_subscription(String, "~/instruction", self._follow, 10)
        node.create_service(Trigger, "~/cancel", self._cancel)
        self._surveys = node.create_service(Trigger, "~/survey", self._survey)
        self._last = Status()
        self._publish(Status(message=f"{site.scan} has {len(site.positions)} waypoints."))

    def end(self) -> None:
        """Stop the robot, and take no more jobs."""
        self._node.destroy_subscription(self._instructions)
        self._node.destroy_subscription(self._choices)
        self._node.destroy_service(self._surveys)
        self.pilot.cancel()

    def _parameter(self, name: str, default: Any) -> Any:
        """Of any type, so that 1 does for 1.0. ROS has no None, so "auto" stands for that."""
        descriptor = ParameterDescriptor(read_only=True, dynamic_typing=True)
        value = self._node.declare_parameter(name, "auto" if default is None else default, descriptor).value
        try:
            if default is None:
                return None if value == "auto" else float(value)
            return type(default)(value)
        except (TypeError, ValueError):
            raise UsageError(f"{name} is {value!r}. Give a number.") from None

    def _follow(self, instruction: Any) -> None:
        self.pilot.follow(self.client, instruction.data)

    def _choose(self, number: Any) -> None:
        try:
            self.pilot.choose(number.data)
        except UsageError as error:
            self._node.get_logger().warning(str(error))

    def _cancel(self, _: Any, response: Any) -> Any:
        self.pilot.cancel()
        response.success = True
        return response

    def _survey(self, _: Any, response: Any) -> Any:
        self.pilot.survey(photos := self.pilot.site.folder / "photos")
        response.success, response.message = True, f"Saving photos in {photos}."
        return response

    def _publish(self, status: Status) -> None:
        self._confidence.publish(Float32(data=math.nan if status.confidence is None else status.confidence))
        self._markers.publish(markers(self.pilot.site, status, self._frame))
        state = asdict(status)
        photos = [choice.pop("photo") for choice in state["choices"]]
        if status.choices != self._last.choices:  # an empty picture replaces that of an earlier question
            for publisher, photo in zip(self._photos, [*photos, b"", b"", b""]):
                publisher.publish(CompressedImage(format="jpeg", data=photo))
        self._state.publish(String(data=json.dumps(state, ensure_ascii=False)))
        if status.reason:
            self._node.get_logger().warning(f"{status.state} ({status.reason}): {status.message}")
        elif (status.state, status.message) != (self._last.state, self._last.message):
            self._node.get_logger().info(
                f"{status.state}: {status.message or ' '.join(status.path)}".strip(": ")
            )
        self._last = status


def main() -> None:
    # rclpy's own handlers would shut ROS down at once, and leave Nav2 driving to its goal.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    ending = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ending.set())
    node, executor = Node("vlnse"), SingleThreadedExecutor()
    executor.add_node(node)
    try:
        navigator = Navigator(node)
    except UsageError as error:
        sys.exit(f"error: {error}")
    try:
        while not ending.is_set():
            executor.spin_once(0.1)
    finally:
        navigator.end()
        while navigator.pilot.busy:
            executor.spin_once(0.1)
        navigator.client.close()
        rclpy.shutdown()


if __name__ == "__main__":
    main()
