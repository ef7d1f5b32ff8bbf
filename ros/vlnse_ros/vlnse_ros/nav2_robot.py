"""A ROS 2 robot, as the loop sees it: a pose, a camera, and Nav2's NavigateToPose action."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from action_msgs.msg import GoalStatus
from geometry_msgs.msg import PoseStamped
from nav2_msgs.action import NavigateToPose
from rclpy.action import ActionClient
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.time import Time
from sensor_msgs.msg import CompressedImage, Image

from vlnse_client import heading_from_quaternion
from vlnse_client.robot import Photo, Pose
from vlnse_client.robot.interface import NeedsHelp

_LATEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)  # which suits every publisher
_ANSWER_SECONDS = 5.0  # for Nav2 to be found, or to end a cancelled goal
_CHANNELS = {  # by encoding: bytes a pixel, and which of them are red, green and blue
    "rgb8": (3, [0, 1, 2]),
    "bgr8": (3, [2, 1, 0]),
    "rgba8": (4, [0, 1, 2]),
    "bgra8": (4, [2, 1, 0]),
    "mono8": (1, [0]),
}


class Nav2Robot:
    def __init__(
        self, node: Node, image_topic: str, pose_topic: str, map_frame: str, base_frame: str
    ) -> None:
        self._node, self._map_frame = node, map_frame
        self._image: Any = None
        self._stamped_pose: Any = None
        self._goal: _Goal | None = None
        self._nav2 = ActionClient(node, NavigateToPose, "navigate_to_pose")
        kind = CompressedImage if image_topic.endswith("compressed") else Image
        node.create_subscription(kind, image_topic, lambda image: setattr(self, "_image", image), _LATEST)
        self._transform = _transform_reader(node, map_frame, base_frame) if pose_topic == "tf" else None
        if not self._transform:
            node.create_subscription(
                PoseStamped, pose_topic, lambda pose: setattr(self, "_stamped_pose", pose), _LATEST
            )

    def now(self) -> float:
        return float(self._node.get_clock().now().nanoseconds / 1e9)

    def pose(self) -> Pose | None:
        if self._transform:
            found = self._transform()
            return found and _pose(found.header, found.transform.translation, found.transform.rotation)
        found = self._stamped_pose
        if found and found.header.frame_id != self._map_frame:
            frames = f"{found.header.frame_id!r}, not in {self._map_frame!r}"
            raise NeedsHelp("stale_pose", f"Poses come in the frame {frames}. Check pose_topic.")
        return found and _pose(found.header, found.pose.position, found.pose.orientation)

    def photo(self) -> Photo | None:
        image = self._image
        if image is None:
            return None
        picture = bytes(image.data) if isinstance(image, CompressedImage) else _pixels(image)
        return Photo(picture, _seconds(image.header))

    def start_driving(self, x: float, y: float, yaw: float) -> None:
        if not self._nav2.wait_for_server(_ANSWER_SECONDS):
            raise NeedsHelp("error", "Nothing offers the action navigate_to_pose. Is Nav2 running?")
        goal = PoseStamped()
        goal.header.frame_id, goal.header.stamp = self._map_frame, self._node.get_clock().now().to_msg()
        goal.pose.position.x, goal.pose.position.y = x, y
        goal.pose.orientation.z, goal.pose.orientation.w = math.sin(yaw / 2), math.cos(yaw / 2)
        self._goal = _Goal(self._nav2.send_goal_async(NavigateToPose.Goal(pose=goal)))

    def arrived(self) -> bool | None:
        return self._goal.succeeded if self._goal and self._goal.ended.is_set() else None

    def stop(self) -> None:
        if self._goal:
            self._goal.cancel()
            if not self._goal.ended.wait(_ANSWER_SECONDS):
                raise NeedsHelp(
                    "error", "Nav2 has not ended the cancelled goal. The robot may still be moving."
                )


class _Goal:
    """One that is cancelled before Nav2 has accepted it is cancelled as soon as Nav2 has."""

    def __init__(self, sent: Any) -> None:
        self.ended, self.succeeded = threading.Event(), False
        self._handle: Any = None
        self._cancelled = False
        sent.add_done_callback(self._on_answer)

    def cancel(self) -> None:
        self._cancelled = True
        if self._handle:
            self._handle.cancel_goal_async()

    def _on_answer(self, sent: Any) -> None:
        if not sent.result().accepted:
            return self.ended.set()
        self._handle = sent.result()
        self._handle.get_result_async().add_done_callback(self._on_result)
        if self._cancelled:
            self.cancel()

    def _on_result(self, result: Any) -> None:
        self.succeeded = result.result().status == GoalStatus.STATUS_SUCCEEDED
        self.ended.set()


def _transform_reader(node: Node, map_frame: str, base_frame: str) -> Callable[[], Any]:
    from tf2_ros import Buffer, TransformException, TransformListener

    listener = TransformListener(Buffer(), node)

    def latest() -> Any:
        try:
            return listener.buffer.lookup_transform(map_frame, base_frame, Time())
        except TransformException:
            return None

    return latest


def _seconds(header: Any) -> float:
    return float(header.stamp.sec + header.stamp.nanosec / 1e9)


def _pose(header: Any, position: Any, turn: Any) -> Pose:
    heading = heading_from_quaternion((turn.x, turn.y, turn.z, turn.w))
    return Pose(position.x, position.y, math.pi / 2 - heading, _seconds(header))


def _pixels(image: Any) -> Any:
    if image.encoding not in _CHANNELS:
        known = ", ".join(_CHANNELS)
        raise NeedsHelp(
            "error", f"Pictures come as {image.encoding}. Use a compressed topic, or one of {known}."
        )
    size, channels = _CHANNELS[image.encoding]
    rows = np.frombuffer(image.data, np.uint8).reshape(image.height, image.step)
    return rows[:, : image.width * size].reshape(image.height, image.width, size)[..., channels]
