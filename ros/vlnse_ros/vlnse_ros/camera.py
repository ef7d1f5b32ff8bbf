"""The latest picture of a camera's topic."""

from __future__ import annotations

from typing import Any

import numpy as np
from rclpy.clock import Clock
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image

from vlnse_client.robot import NeedsHelp

_LOOK_SECONDS = 0.25  # between looks at who publishes
_CHANNELS = {  # by encoding: bytes a pixel, and which of them are red, green and blue
    "rgb8": (3, [0, 1, 2]),
    "bgr8": (3, [2, 1, 0]),
    "rgba8": (4, [0, 1, 2]),
    "bgra8": (4, [2, 1, 0]),
    "mono8": (1, [0]),
}
# Two pixels share four bytes. These are the places of their two Y, and of U and V.
_YUYV, _UYVY = [0, 2, 1, 3], [1, 3, 0, 2]
_PAIRS = {"yuv422_yuy2": _YUYV, "yuyv": _YUYV, "yuv422": _UYVY, "uyvy": _UYVY}
_FROM_UV = np.array([[0, -0.392, 2.017], [1.596, -0.813, 0]], np.float32)  # to RGB, by ITU-R BT.601


class Camera:
    """It subscribes as reliably as the publishers allow.

    Best effort loses a large picture whenever one of its fragments is dropped, which is nearly always. But a
    reliable subscriber hears nothing from a publisher that offers only best effort.
    """

    def __init__(self, node: Node, topic: str) -> None:
        self._node, self._topic = node, topic
        self.latest: Any = None  # message
        self._subscribe(ReliabilityPolicy.BEST_EFFORT)
        node.create_timer(_LOOK_SECONDS, self._match_publishers, clock=Clock())  # a simulator's may be paused

    def _subscribe(self, reliability: Any) -> None:
        self._subscription = self._node.create_subscription(
            CompressedImage if self._topic.endswith("compressed") else Image,
            self._topic,
            lambda image: setattr(self, "latest", image),
            QoSProfile(depth=1, reliability=reliability),
        )

    def _match_publishers(self) -> None:
        publishers = self._node.get_publishers_info_by_topic(self._subscription.topic_name)
        reliable = all(each.qos_profile.reliability == ReliabilityPolicy.RELIABLE for each in publishers)
        wanted = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        if publishers and wanted != self._subscription.qos_profile.reliability:
            self._node.destroy_subscription(self._subscription)
            self._subscribe(wanted)


def picture_of(image: Any) -> Any:
    """A file's bytes, or (height, width, channels) pixels."""
    if isinstance(image, CompressedImage):
        return image.data
    if image.encoding not in (known := [*_CHANNELS, *_PAIRS]):
        raise NeedsHelp(
            "error",
            f"Pictures come as {image.encoding}. Use a compressed topic, or one of {', '.join(known)}.",
        )
    rows = np.frombuffer(image.data, np.uint8).reshape(image.height, image.step)
    if image.encoding in _CHANNELS:
        size, channels = _CHANNELS[image.encoding]
        return rows[:, : image.width * size].reshape(image.height, image.width, size)[..., channels]
    pairs = rows[:, : image.width // 2 * 4].reshape(image.height, -1, 4)[..., _PAIRS[image.encoding]]
    y, uv = pairs[..., :2] - np.float32(16), pairs[..., 2:] - np.float32(128)
    rgb = 1.164 * y[..., None] + (uv @ _FROM_UV)[..., None, :]
    return rgb.round().clip(0, 255).astype(np.uint8).reshape(image.height, -1, 3)
