"""A ROS 2 robot, as the loop sees it: a pose, a camera, and Nav2's NavigateToPose action."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

from action_msgs.msg import GoalStatus
from action_msgs.srv import CancelGoal
from geometry_msgs.msg import PoseStamped
from nav2_msgs.action import NavigateToPose
from rclpy.action import ActionClient
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.time import Time

from vlnse_client import InvalidInput, heading_from_quaternion
from vlnse_client.robot import NeedsHelp, Photo, Pose
from vlnse_client.robot.interface import Cancelled
from vlnse_ros.camera import Camera, picture_of

_LATEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)  # which suits every publisher
_ANSWER_SECONDS = 5.0  # for Nav2 to be found, or to end a cancelled goal


class Nav2Robot:
    def __init__(
        self, node: Node, image_topic: str, pose_topic: str, map_frame: str, base_frame: str
    ) -> None:
        self._node, self._map_frame = node, map_frame
        self._camera = Camera(node, image_topic)
        self._photo: tuple[Any, Photo | None] = None, None  # with its message, so that each is converted once
        self._stamped_pose: Any = None
        self._goal: _Goal | None = None
        self._nav2 = ActionClient(node, NavigateToPose, "navigate_to_pose")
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
        if (image := self._camera.latest) is not self._photo[0]:
            self._photo = image, Photo(picture_of(image), _seconds(image.header))
        return self._photo[1]

    def start_driving(self, x: float, y: float, yaw: float) -> None:
        if not self._nav2.wait_for_server(_ANSWER_SECONDS):
            raise NeedsHelp("error", "Nothing offers the action navigate_to_pose. Is Nav2 running?")
        goal = PoseStamped()
        goal.header.frame_id, goal.header.stamp = self._map_frame, self._node.get_clock().now().to_msg()
        goal.pose.position.x, goal.pose.position.y = x, y
        goal.pose.orientation.z, goal.pose.orientation.w = math.sin(yaw / 2), math.cos(yaw / 2)
        self._goal = _Goal(self._nav2, self._node.executor)
        self._goal.send(NavigateToPose.Goal(pose=goal))

    def arrived(self) -> bool | None:
        if not (self._goal and self._goal.ended.is_set()):
            return None
        if self._goal.failure:
            raise self._goal.failure
        return True

    def stop(self) -> None:
        if self._goal and not self._goal.ended.is_set():
            self._goal.cancel()
            if not self._goal.ended.wait(_ANSWER_SECONDS):
                raise NeedsHelp("error", "Nav2 has not ended the cancelled goal.")


class _Goal:
    """One that is cancelled before Nav2 has accepted it is cancelled as soon as Nav2 has.

    Every request goes out on the executor's thread. From any other, rclpy can drop a quick answer.
    """

    def __init__(self, nav2: ActionClient, executor: Any) -> None:
        self._nav2, self._executor = nav2, executor
        self.ended = threading.Event()
        self.failure: Exception | None = None
        self._handle: Any = None
        self._cancelled = False

    def send(self, goal: Any) -> None:
        self._executor.create_task(
            lambda: self._nav2.send_goal_async(goal).add_done_callback(self._on_answer)
        )

    def cancel(self) -> None:
        self._cancelled = True
        self._executor.create_task(self._send_cancel)

    def _send_cancel(self) -> None:
        if self._handle and self._cancelled:
            self._handle.cancel_goal_async().add_done_callback(self._on_cancel_answer)

    def _on_cancel_answer(self, future: Any) -> None:
        """A Nav2 that was restarted has lost the goal, and will never send its result."""
        if future.result().return_code == CancelGoal.Response.ERROR_UNKNOWN_GOAL_ID:
            self.ended.set()

    def _on_answer(self, sent: Any) -> None:
        if not sent.result().accepted:
            self.failure = NeedsHelp(
                "error",
                "Nav2 rejected the goal. It does that until it is active, which takes an initial pose, and "
                "while it does another kind of task. Its log has the cause.",
            )
            return self.ended.set()
        self._handle = sent.result()
        self._handle.get_result_async().add_done_callback(self._on_result)
        self._send_cancel()

    def _on_result(self, future: Any) -> None:
        answer = future.result()
        if answer.status == GoalStatus.STATUS_CANCELED:
            self.failure = Cancelled("Somebody else cancelled Nav2's goal.")
        elif answer.status != GoalStatus.STATUS_SUCCEEDED:
            # Humble's result has neither.
            code, text = (getattr(answer.result, name, None) for name in ("error_code", "error_msg"))
            cause = f", with error {code}" * bool(code) + f": {text}".rstrip(".") * bool(text)
            self.failure = NeedsHelp("unreachable", f"Nav2 gave up{cause or '. The way may be blocked'}.")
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
    quaternion = turn.x, turn.y, turn.z, turn.w
    try:
        heading = math.nan if math.isnan(sum(quaternion)) else heading_from_quaternion(quaternion)
    except InvalidInput as error:
        raise NeedsHelp("stale_pose", f"{error} Check the robot's localisation.") from None
    return Pose(position.x, position.y, math.pi / 2 - heading, _seconds(header))
