"""The graph and the robot's progress on it, for RViz."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from geometry_msgs.msg import Point
from std_msgs.msg import ColorRGBA
from visualization_msgs.msg import Marker, MarkerArray

from vlnse_client.robot import Site, Status

_GREY, _BLUE, _GREEN, _RED = (0.6, 0.6, 0.6), (0.1, 0.4, 0.9), (0.1, 0.7, 0.2), (0.9, 0.2, 0.1)


def markers(site: Site, status: Status, frame: str) -> Any:
    found: list[Any] = []

    def add(name: str, kind: int, size: float, colour: tuple[float, float, float], ids: Iterable[str]) -> Any:
        marker = Marker(ns=name, type=kind, color=ColorRGBA(r=colour[0], g=colour[1], b=colour[2], a=1.0))
        marker.header.frame_id = frame
        marker.scale.x = marker.scale.y = marker.scale.z = size
        points = [Point(x=site.positions[id][0], y=site.positions[id][1]) for id in ids]
        if len(points) < (2 if kind == Marker.LINE_STRIP else 1):
            marker.action = Marker.DELETE
        elif kind == Marker.TEXT_VIEW_FACING:
            marker.pose.position = Point(x=points[0].x, y=points[0].y, z=1.5 if name == "state" else 0.5)
        else:
            marker.points = points
        found.append(marker)
        return marker

    ends = (
        id
        for here, others in site.neighbours.items()
        for there in others
        if here < there
        for id in (here, there)
    )
    add("edges", Marker.LINE_LIST, 0.02, _GREY, ends)
    add("waypoints", Marker.SPHERE_LIST, 0.15, _GREY, site.positions)
    for number, (id, name) in enumerate(site.names.items()):
        label = add("names", Marker.TEXT_VIEW_FACING, 0.3, _GREY, [id])
        label.id, label.text = number, name
    add("visited", Marker.LINE_STRIP, 0.06, _BLUE, status.visited)
    add("path", Marker.LINE_STRIP, 0.08, _GREEN, status.visited[-1:] + status.path)
    add("choices", Marker.SPHERE_LIST, 0.4, _RED, (each.goals[-1].waypoint for each in status.choices))
    state = add("state", Marker.TEXT_VIEW_FACING, 0.4, _RED if status.reason else _BLUE, status.visited[-1:])
    state.text = f"{status.state}: {status.reason}" if status.reason else status.state
    return MarkerArray(markers=found)
