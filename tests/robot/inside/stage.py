"""The real node in a process of its own, and around it a simulated robot, a stand-in for Nav2 and a user.

This folder runs under ROS's Python, in a network namespace that has only loopback.
"""

import io
import json
import math
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import rclpy
import yaml
from geometry_msgs.msg import PoseStamped
from nav2_msgs.action import NavigateToPose
from rclpy.action import ActionServer, CancelResponse, GoalResponse
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.task import Future
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Float32, String
from std_srvs.srv import Trigger
from visualization_msgs.msg import MarkerArray

import vlnse_ros
from benchmarks.servers import serving, wait_until

assert [name for _, name in socket.if_nameindex()] == ["lo"], "DDS must not reach a real network"

AT_REST = ("arrived", "surveyed", "cancelled", "needs_help")
LAUNCH = Path(vlnse_ros.__file__).parents[1] / "launch" / "navigator.launch.xml"


def server(bundle):
    return serving(Path(bundle), program=[os.environ["VLNSE_SERVER"]])


def node_command(**arguments):
    """What `ros2 launch` would start. That has no wheels either."""
    launch = ElementTree.parse(LAUNCH)
    values = {arg.get("name"): arg.get("default") for arg in launch.iter("arg")}
    assert arguments.keys() <= values.keys()
    values |= arguments

    def filled(text):
        return re.sub(r"\$\(var (\w+)\)", lambda match: str(values[match[1]]), text)

    flags = ["-r", "__ns:=/" + filled(launch.find("node").get("namespace"))]
    for remap in launch.iter("remap"):
        flags += ["-r", f"{remap.get('from')}:={filled(remap.get('to'))}"]
    for param in launch.iter("param"):
        text = filled(param.get("value"))
        value = text if param.get("type") == "str" else yaml.safe_load(text)
        flags += ["-p", f"{param.get('name')}:={json.dumps(value)}"]
    return [sys.executable, "-m", "vlnse_ros.node", "--ros-args", *flags]


class Stage:
    def __init__(self, node, robot):
        self.node, self.robot = node, robot
        self.states, self.latest = [], {}
        self.accepting, self.seconds_to_accept, self.cancel_response = True, 0, CancelResponse.ACCEPT
        self._driving = None
        self.failure = {}  # the fields of an aborted goal's result
        self._poses = [node.create_publisher(PoseStamped, topic, 1) for topic in ("pose", "tf")]
        self._jpeg = node.create_publisher(
            CompressedImage, "camera/image_raw/compressed", qos_profile_sensor_data
        )
        self._raw = node.create_publisher(Image, "camera/image_raw", qos_profile_sensor_data)
        self._instruction = node.create_publisher(String, "vlnse/instruction", 1)
        self._services = {name: node.create_client(Trigger, f"vlnse/{name}") for name in ("cancel", "survey")}
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        node.create_subscription(
            String, "vlnse/state", lambda m: self.states.append(json.loads(m.data)), latched
        )
        for kind, name in ((Float32, "confidence"), (MarkerArray, "markers")):
            node.create_subscription(
                kind, f"vlnse/{name}", self._keeper(name), latched, raw=name == "markers"
            )
        self._start_nav2()
        node.create_timer(0.02, self._tick)

    def _start_nav2(self):
        self._nav2 = ActionServer(
            self.node,
            NavigateToPose,
            "navigate_to_pose",
            self._navigate,
            callback_group=ReentrantCallbackGroup(),
            goal_callback=self._accept,
            cancel_callback=lambda _: self.cancel_response,
            result_timeout=2,
        )

    def restart_nav2(self):
        """It forgets its goal, and sends no result."""

        def restart():
            self._driving = self.robot.goal = None
            self._nav2.destroy()
            self._start_nav2()

        wait_until(self.node.executor.create_task(restart).done)

    def _keeper(self, name):
        return lambda message: self.latest.update({name: message})

    def connected(self):
        clients = all(client.service_is_ready() for client in self._services.values())
        return self.states and clients and self._instruction.get_subscription_count()

    def tell(self, instruction):
        self.states.clear()
        self._instruction.publish(String(data=instruction))

    def call(self, service):
        self.states.clear()
        answer = self._services[service].call_async(Trigger.Request())
        wait_until(answer.done)
        assert answer.result().success

    def outcome(self, seconds=60):
        wait_until(lambda: self.states and self.states[-1]["state"] in AT_REST, seconds)
        return self.states[-1]

    def _accept(self, _):
        self.latest["asked"] = True
        time.sleep(self.seconds_to_accept)
        return GoalResponse.ACCEPT if self.accepting else GoalResponse.REJECT

    async def _navigate(self, handle):
        assert handle.request.pose.header.frame_id == "map"
        assert not self._driving, "a second goal came before the first had ended"
        pose = handle.request.pose.pose
        yaw = 2 * math.atan2(pose.orientation.z, pose.orientation.w)
        self.robot.start_driving(pose.position.x, pose.position.y, yaw)
        self._driving = handle, (ended := Future(executor=self.node.executor))
        await ended
        ended.result()()
        return NavigateToPose.Result(**self.failure)

    def _tick(self):
        if self._driving:
            handle, ended = self._driving
            if handle.is_cancel_requested:
                self.robot.stop()
                ended.set_result(handle.canceled)
            elif (arrived := self.robot.arrived()) is not None:
                ended.set_result(handle.succeed if arrived else handle.abort)
            self._driving = None if ended.done() else self._driving
        pose = PoseStamped()
        pose.header.frame_id, pose.header.stamp = "map", self.node.get_clock().now().to_msg()
        x, y, yaw = self.robot.at
        pose.pose.position.x, pose.pose.position.y = x, y
        pose.pose.orientation.z, pose.pose.orientation.w = math.sin(yaw / 2), math.cos(yaw / 2)
        if "pose" not in self.robot.frozen:
            for publisher in self._poses:
                publisher.publish(pose)
        if "photo" not in self.robot.frozen:
            jpeg = self.robot.photo().picture
            self._jpeg.publish(CompressedImage(header=pose.header, format="jpeg", data=jpeg))
            if self._raw.get_subscription_count():  # as BGR, in padded rows
                pixels = np.asarray(PIL.Image.open(io.BytesIO(jpeg)))[..., ::-1]
                rows = np.pad(pixels.reshape(len(pixels), -1), ((0, 0), (0, 5)))
                sizes = {"height": len(rows), "width": pixels.shape[1], "step": rows.shape[1]}
                self._raw.publish(Image(header=pose.header, encoding="bgr8", data=rows.tobytes(), **sizes))


@contextmanager
def staged(robot, **arguments):
    rclpy.init()
    executor, node, ending = (
        SingleThreadedExecutor(),
        rclpy.create_node("stage", namespace=arguments.get("namespace")),
        threading.Event(),
    )
    executor.add_node(node)
    stage = Stage(node, robot)

    def spin():
        while not ending.is_set():
            executor.spin_once(0.1)

    (thread := threading.Thread(target=spin, daemon=True)).start()
    stage.process = subprocess.Popen(
        node_command(camera=robot.camera, camera_yaw=robot.camera_yaw, **arguments)
    )
    try:
        wait_until(stage.connected)
        yield stage
    finally:
        stage.process.terminate()
        try:
            stage.process.wait(15)
        finally:
            stage.process.kill()
            ending.set()
            thread.join()
            node.destroy_node()
            rclpy.shutdown()
