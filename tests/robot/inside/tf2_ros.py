"""Stands in for tf2, which has no wheels. It knows the one transform that comes on `/tf`, as a pose."""

from geometry_msgs.msg import PoseStamped, TransformStamped


class TransformException(Exception):
    pass


class Buffer:
    latest = None

    def lookup_transform(self, target_frame, source_frame, time):
        if not self.latest or (target_frame, source_frame, time.nanoseconds) != ("map", "base_link", 0):
            raise TransformException
        found, pose = TransformStamped(header=self.latest.header), self.latest.pose
        found.transform.translation.x, found.transform.translation.y = pose.position.x, pose.position.y
        found.transform.rotation = pose.orientation
        return found


class TransformListener:
    def __init__(self, buffer, node):
        self.buffer = buffer
        node.create_subscription(PoseStamped, "/tf", lambda pose: setattr(buffer, "latest", pose), 1)
