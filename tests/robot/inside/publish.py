"""A camera in a process of its own: `publish.py RELIABILITY BYTES`. The stamp counts its pictures."""

import array
import os
import signal
import sys
import time

import rclpy
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import CompressedImage

rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
node, qos = rclpy.create_node("publisher"), QoSProfile(depth=1, reliability=ReliabilityPolicy[sys.argv[1]])
publisher = node.create_publisher(CompressedImage, "large/compressed", qos)
image = CompressedImage(format="jpeg", data=array.array("B", os.urandom(int(sys.argv[2]))))
try:
    for image.header.stamp.sec in range(400):
        publisher.publish(image)
        time.sleep(0.1)
finally:
    node.destroy_node()
    rclpy.shutdown()
