"""From an occupancy map, an earlier graph and the user's changes to a site's navigation graph."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output, write_json
from vlnse.base.terminal import note
from vlnse.site.areas import Areas
from vlnse.site.edges import connect
from vlnse.site.edits import GENERATED, Edits, unturned
from vlnse.site.floor import BAND, Floor
from vlnse.site.floor_file import check_floor_output, write_floor
from vlnse.site.graph_files import Recipe, Waypoint, connectivity, only_scan, read_graph
from vlnse.site.occupancy import OccupancyMap, read_map
from vlnse.site.places import TEMPLATE, id_for, read_places
from vlnse.site.waypoints import spread_waypoints
from vlnse.understanding.layout import FloorPlan
from vlnse.world.graph import graph_file
from vlnse.world.layout import places_file

RADIUS = 0.25  # metres, of a robot about which nothing is said
MAX_FLOOR = 20_000  # square metres: some 5,000 waypoints. A graph's file grows with their square
DRAWN_BY = "vlnse site map"
NO_KEEPOUT = Path("none")


@dataclass(frozen=True)
class Site:
    areas: Areas
    floor: Floor
    waypoints: list[Waypoint]  # with those that are left out
    edges: list[tuple[int, int]]  # between the V included ones

    @property
    def included(self) -> list[Waypoint]:
        return [each for each in self.waypoints if each.included]

    @property
    def positions(self) -> Doubles:
        """(V, 2) in the map's frame."""
        return np.array([(each.x, each.y) for each in self.included])

    @property
    def joined(self) -> Bools:
        """Between all the waypoints."""
        joined = np.zeros((len(self.waypoints),) * 2, bool)
        places = np.flatnonzero([each.included for each in self.waypoints])
        for here, there in self.edges:
            joined[places[here], places[there]] = joined[places[there], places[here]] = True
        return joined


def map_site(
    map_file: Path,
    folder: Path,
    radius: float | None,
    keepout: Path | None = None,
    start: tuple[float, float] | None = None,
) -> tuple[Site, Path, list[Waypoint]]:
    """Write or update the folder's graph. Returns it, its file, and the waypoints that it had before."""
    scan = only_scan(folder)
    if scan and not places_file(folder).exists():
        raise InputError(
            f"{graph_file(folder, scan)} has no places.yaml beside its folder, so it was made another way "
            f"and its edges would be lost. Choose another --out, or create an empty {places_file(folder)}."
        )
    earlier, recipe = read_graph(folder, scan) if scan else ([], Recipe())
    radius = radius or recipe.robot_radius or RADIUS
    keepout = None if keepout == NO_KEEPOUT else keepout or _earlier_keepout(folder, recipe)
    occupancy, places = read_map(map_file, keepout), read_places(folder)
    path = graph_file(folder, scan or id_for(map_file.stem) or "site")
    check_output(drawing_file(folder), "a drawing of a graph", _is_drawing, [occupancy.image])
    check_floor_output(folder)
    if occupancy.ignored_yaw:
        note(
            f"The origin of {map_file} has a yaw of {occupancy.ignored_yaw:g}. Nav2's costmaps and AMCL "
            "ignore it, and so does the graph. RViz draws the map turned, so take positions from graph.png."
        )
        if recipe.version == 1:
            earlier = unturned(earlier, occupancy, places, places_file(folder))
    edits = Edits(earlier, places, places_file(folder))
    site = build_site(occupancy, radius, edits, start)
    if not places_file(folder).exists():
        with atomic(places_file(folder)) as draft:
            draft.write_text(TEMPLATE)
    mask = os.path.relpath(keepout.resolve(), folder.resolve()) if keepout else None
    recipe = Recipe(robot_radius=radius, keepout=mask)
    write_json(path, connectivity(site.waypoints, site.joined, **recipe._asdict()), indent=None)
    write_floor(folder, _floor_plan(site, edits), map_file)
    return site, path, earlier


def _floor_plan(site: Site, edits: Edits) -> FloorPlan:
    occupancy, at = site.floor.occupancy, {each.id: (each.x, each.y) for each in site.waypoints}
    middles = [
        np.mean([at[one], at[other]], 0) for one, other in edits.removed_edges if at.keys() >= {one, other}
    ]
    return FloorPlan(
        occupancy.free | occupancy.kept_out,
        site.floor.reachable,
        occupancy.resolution,
        np.array(occupancy.origin),
        np.reshape([*edits.closed, *middles], (-1, 2)),
    )


def _earlier_keepout(folder: Path, recipe: Recipe) -> Path | None:
    """A run that forgot the mask would lead the robot through what it guards."""
    if recipe.keepout is None:
        return None
    if not (mask := (folder / recipe.keepout).resolve()).is_file():
        raise InputError(
            f"This site was made with the keepout mask {mask}, which is missing. Give its place with "
            f"--keepout, or do without one with --keepout {NO_KEEPOUT}."
        )
    note(f"Keeping to the last run's keepout mask, {mask}.")
    return mask


def drawing_file(folder: Path) -> Path:
    return folder / "graph.png"


def _is_drawing(path: Path) -> bool:
    with suppress(UnidentifiedImageError), Image.open(path) as image:
        return image.info.get("Software") == DRAWN_BY
    return False


def build_site(
    occupancy: OccupancyMap, radius: float, edits: Edits, start: tuple[float, float] | None = None
) -> Site:
    areas = Areas(occupancy, radius, edits.closed)
    floor = Floor(areas, _choose_area(areas, edits, start))

    def on_grid(x: float, y: float) -> Doubles:
        return floor.occupancy.to_grid(np.array([x, y])).round(3)

    def in_sight(one: Waypoint, other: Waypoint) -> bool:
        return floor.room_along(on_grid(one.x, one.y), on_grid(other.x, other.y)) > 0

    waypoints = edits.settled(areas, floor.area, in_sight)
    points = [on_grid(each.x, each.y) for each in waypoints if each.included]
    spread = spread_waypoints(floor, points, [on_grid(*each) for each in edits.closed])
    # In reading order, so that a number is easy to find on the drawing.
    network = connect(floor, points + sorted(spread, key=lambda point: (-(point[1] // BAND), point[0])))
    numbers = count(
        1 + max((int(m[1]) for each in waypoints if (m := GENERATED.fullmatch(each.id))), default=0)
    )
    waypoints += [
        Waypoint(f"w{next(numbers)}", *floor.occupancy.to_map(point).round(6).tolist())
        for point in network.points[len(points) :]
    ]
    edges = [(here, there) for here, others in enumerate(network.joined) for there in others if here < there]
    return _without_removed_edges(Site(areas, floor, waypoints, edges), edits)


def _choose_area(areas: Areas, edits: Edits, start: tuple[float, float] | None) -> int:
    area = (
        areas.holding_most(edits.asked_for)
        or areas.holding_most(edits.earlier_positions)
        or areas.likeliest()
    )
    if start:
        if not areas.at(*start):
            raise InputError(f"--start {start[0]:g} {start[1]:g} {areas.why_not_in(area, *start)}.")
        area = areas.at(*start)
    size = areas.square_metres[area]
    if area in areas.outdoors:
        note(
            "The robot's area runs out to the edge of the image with no wall, so it may be outdoors. If it "
            "is, give a point indoors with --start X Y, and close the outer doors with --keepout."
        )
    elif (outside := math.fsum(areas.square_metres[each] for each in areas.outdoors)) > size:
        note(
            f"Taking the {outside:,.0f} square metres that run out to the edge of the image as outdoors. "
            "If the robot drives there, give a point there with --start X Y."
        )
    if size > MAX_FLOOR:
        raise InputError(
            f"{areas.occupancy.image} has {size:,.0f} square metres of floor, and the limit is "
            f"{MAX_FLOOR:,}. Check the map's resolution, or crop it."
        )
    return area


def _without_removed_edges(site: Site, edits: Edits) -> Site:
    """They go last, so that no other edge takes their place. What they cut off is left out."""
    if not edits.removed_edges:
        return site
    included = site.included
    pairs = {frozenset((included[here].id, included[there].id)): (here, there) for here, there in site.edges}
    for pair in edits.removed_edges:
        if not pairs.pop(frozenset(pair), None):
            note(f"No edge joins {pair[0]} and {pair[1]}, so there is none to remove.")
    ends = np.array(list(pairs.values()), int).reshape(-1, 2)
    parts = connected_components(coo_array((np.ones(len(ends)), ends.T), (len(included),) * 2), False)[1]
    named = np.array([bool(each.names) for each in included])
    kept = parts == np.bincount(parts, 1 + named * len(included)).argmax()
    lost = {each.id: each for each, stays in zip(included, kept, strict=True) if not stays}
    edits.refuse(
        [f"{each.label} is cut off by the edges under `remove`" for each in lost.values() if each.names]
    )
    places = np.cumsum(kept) - 1
    return replace(
        site,
        waypoints=[replace(each, included=False) if each.id in lost else each for each in site.waypoints],
        edges=[(int(places[here]), int(places[there])) for here, there in ends if kept[here]],
    )
