"""A robot that follows instructions on a site's graph, and surveys it. Nothing here knows ROS.

Give `Robot`'s six methods for your own robot, and hand it to a `Pilot`.
"""

from vlnse_client.robot.interface import NeedsHelp, Photo, Pose, Robot, Settings, Status
from vlnse_client.robot.pilot import Pilot
from vlnse_client.robot.site import Site

__all__ = ["NeedsHelp", "Photo", "Pilot", "Pose", "Robot", "Settings", "Site", "Status"]
