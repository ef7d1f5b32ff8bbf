"""From an occupancy map, an earlier graph and the user's changes to a site's navigation graph."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output, write_json
from vlnse.site.edges import connect
from vlnse.site.floor import Floor
from vlnse.site.graph_files import Waypoint, connectivity, only_scan, read_radius, read_waypoints
from vlnse.site.occupancy import OccupancyMap, read_map
from vlnse.site.places import TEMPLATE, Places, id_for, read_places
from vlnse.site.waypoints import spread_waypoints
from vlnse.world.graph import graph_file
from vlnse.world.layout import places_file

RADIUS = 0.25  # metres, of a robot about which nothing is said
MAX_FLOOR = 20_000  # square metres: some 5,000 waypoints. A graph's file grows with their square
DRAWN_BY = "vlnse site map"
_GENERATED = re.compile(r"w(\d+)")
_SAME_SPOT = 0.5  # metres


@dataclass(frozen=True)
class Site:
    floor: Floor
    waypoints: list[Waypoint]  # the V included ones, then those left out
    edges: list[tuple[int, int]]

    @property
    def included(self) -> list[Waypoint]:
        return [each for each in self.waypoints if each.included]

    @property
    def positions(self) -> Doubles:
        """(V, 2) in the map's frame."""
        return np.array([(each.x, each.y) for each in self.included])

    @property
    def joined(self) -> Bools:
        joined = np.zeros((len(self.waypoints),) * 2, bool)
        for here, there in self.edges:
            joined[here, there] = joined[there, here] = True
        return joined


def map_site(map_file: Path, folder: Path, radius: float | None) -> tuple[Site, Path, list[Waypoint]]:
    """Write or update the folder's graph. Returns it, its file, and the waypoints that it had before."""
    occupancy, scan = read_map(map_file), only_scan(folder)
    if scan and not places_file(folder).exists():
        raise InputError(
            f"{graph_file(folder, scan)} has no places.yaml beside its folder, so it was made another way "
            f"and its edges would be lost. Choose another --out, or create an empty {places_file(folder)}."
        )
    earlier = read_waypoints(folder, scan) if scan else []
    radius = radius or (read_radius(folder, scan) if scan else None) or RADIUS
    path = graph_file(folder, scan or id_for(map_file.stem) or "site")
    check_output(drawing_file(folder), "a drawing of a graph", _is_drawing, [occupancy.image])
    places = read_places(folder)
    try:
        site = build_site(occupancy, radius, earlier, places)
    except _BadPlace as error:
        raise InputError(f"{places_file(folder)}: {error}") from None
    if not places_file(folder).exists():
        with atomic(places_file(folder)) as draft:
            draft.write_text(TEMPLATE)
    write_json(path, connectivity(site.waypoints, site.joined, robot_radius=radius), indent=None)
    return site, path, earlier


def drawing_file(folder: Path) -> Path:
    return folder / "graph.png"


def _is_drawing(path: Path) -> bool:
    with suppress(UnidentifiedImageError), Image.open(path) as image:
        return image.info.get("Software") == DRAWN_BY
    return False


def build_site(occupancy: OccupancyMap, radius: float, earlier: list[Waypoint], places: Places) -> Site:
    def on_grid(waypoint: Waypoint) -> Doubles:
        return occupancy.to_grid(np.array([waypoint.x, waypoint.y])).round(3)

    known = _edited(earlier, places)
    removed = [on_grid(each) for each in known if each.id in places.remove]
    floor = Floor(occupancy, radius, removed)
    if (area := len(floor.centres) * floor.resolution**2) > MAX_FLOOR:
        raise InputError(
            f"{occupancy.image} has {area:,.0f} square metres of floor, and the limit is {MAX_FLOOR:,}. "
            "Check the map's resolution, or crop it."
        )
    placed = {*places.move, *map(id_for, places.add)} - set(places.remove)
    kept: list[Waypoint] = []
    # What the user asked for comes first, and what was left out before comes last.
    for each in sorted(known, key=lambda each: (each.id not in placed, not each.name, not each.included)):
        if each.id in places.remove or not (
            each.included or each.id in placed or _GENERATED.fullmatch(each.id)
        ):
            continue
        if not floor.holds(on_grid(each)):
            if each.id in placed or each.name:
                raise _BadPlace(
                    f"the robot cannot get to {each.name or each.id} at [{each.x:g}, {each.y:g}]. It is "
                    f"within {radius:g} m of a wall or of unknown space, or cut off. Move it, or take it out."
                )
            continue
        rivals = [other for other in kept if other.id in placed] if each.included else kept
        near = [other for other in rivals if np.hypot(other.x - each.x, other.y - each.y) < _SAME_SPOT]
        if near and (each.id in placed or each.name):
            raise _BadPlace(f"{each.id} and {near[0].id} are less than {_SAME_SPOT} m apart. Move one.")
        if not near:
            kept.append(each)
    ids = {each.id for each in kept}
    kept = [replace(each, included=True) for each in known if each.id in ids]

    points = [on_grid(each) for each in kept]
    network = connect(floor, points + _in_reading_order(spread_waypoints(floor, points, removed)))
    numbers = count(1 + max((int(m[1]) for each in known if (m := _GENERATED.fullmatch(each.id))), default=0))
    added = [
        Waypoint(f"w{next(numbers)}", *occupancy.to_map(point).round(6).tolist())
        for point in network.points[len(kept) :]
    ]
    left_out = [replace(each, included=False) for each in known if each.id not in ids]
    edges = [(here, there) for here, others in enumerate(network.joined) for there in others if here < there]
    return Site(floor, kept + added + left_out, edges)


class _BadPlace(InputError):
    pass


def _edited(earlier: list[Waypoint], places: Places) -> list[Waypoint]:
    """The earlier waypoints with the user's names and positions, and then the user's own."""
    known = {
        each.id: replace(each, name=None, included=each.included and bool(_GENERATED.fullmatch(each.id)))
        for each in earlier
    }
    ids = list(map(id_for, places.add))
    for id, (name, (x, y)) in zip(ids, places.add.items(), strict=True):
        if _GENERATED.fullmatch(id) or ids.count(id) > 1:
            raise _BadPlace(
                f"{name!r} under `add` would get the id {id}, as another waypoint does. Rename it."
            )
        known[id] = Waypoint(id, x, y, name)
    for id in (*places.name, *places.move, *places.remove):
        if id not in known:
            raise _BadPlace(f"there is no waypoint {id!r}. The ids are on graph.png, such as w1.")
    for id, (x, y) in places.move.items():
        known[id] = replace(known[id], x=x, y=y)
    for id, name in places.name.items():
        known[id] = replace(known[id], name=name)
    return list(known.values())


def _in_reading_order(points: list[Doubles]) -> list[Doubles]:
    """So that a number is easy to find on the drawing."""
    return sorted(points, key=lambda point: (-(point[1] // 40), point[0]))
