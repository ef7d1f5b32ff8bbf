"""What the earlier graph and places.yaml ask of a site's waypoints. All faults are named at once."""

import cmath
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.site.areas import Areas
from vlnse.site.graph_files import Waypoint
from vlnse.site.occupancy import OccupancyMap
from vlnse.site.places import Places, id_for

GENERATED = re.compile(r"w(\d+)")  # the id of a waypoint that the user did not add
_SAME_SPOT = 0.5  # metres


class Edits:
    def __init__(self, earlier: Sequence[Waypoint], places: Places, source: Path) -> None:
        self._source, self._faults = source, list[str]()
        self.earlier_positions = [(each.x, each.y) for each in earlier if each.included]
        self.removed_edges, self._removed = places.removed_edges, places.removed_waypoints
        known = {
            each.id: replace(each, names=(), included=each.included and bool(GENERATED.fullmatch(each.id)))
            for each in earlier
        }
        # Photos are filed by id, so a place keeps the one that a version 1 graph gave it, which has no marks.
        ids = {
            each.names[0]: each.id for each in earlier if each.names and each.id == _unmarked(each.names[0])
        }
        added: set[str] = set()
        for name, (x, y) in places.add.items():
            id = ids.get(name) or id_for(name)
            if GENERATED.fullmatch(id) or id in added:
                self._faults.append(f"{name!r} under `add` would get the id {id}, as another does. Rename it")
            else:
                known[id] = Waypoint(id, x, y, (name,))
                added.add(id)
        for id in dict.fromkeys([*places.name, *places.move, *(id for each in places.remove for id in each)]):
            if id not in known:
                self._faults.append(f"there is no waypoint {id!r}. The ids are on graph.png, such as w1")
                continue
            x, y = places.move.get(id, (known[id].x, known[id].y))
            known[id] = replace(known[id], x=x, y=y, names=tuple(places.name.get(id, known[id].names)))
        self._known = known
        self._placed = {*places.move, *added} - self._removed

    @property
    def closed(self) -> list[tuple[float, float]]:
        return [(each.x, each.y) for each in self._known.values() if each.id in self._removed]

    @property
    def asked_for(self) -> list[tuple[float, float]]:
        """The positions of the waypoints that the user named or placed."""
        return [(each.x, each.y) for each in self._candidates() if self._is_wanted(each)]

    def settled(
        self, areas: Areas, area: int, in_sight: Callable[[Waypoint, Waypoint], bool]
    ) -> list[Waypoint]:
        """All the known waypoints. Those that stand in the area, each on a spot of its own, are included."""
        kept: dict[str, Waypoint] = {}
        faults = self._faults.copy()
        for each in self._candidates():
            if areas.at(each.x, each.y) != area:
                if self._is_wanted(each):
                    faults.append(f"{each.label} {areas.why_not_in(area, each.x, each.y)}")
                continue
            rivals = [kept[id] for id in self._placed & kept.keys()] if each.included else kept.values()
            gaps = {other: math.hypot(other.x - each.x, other.y - each.y) for other in rivals}
            near = [other for other, gap in gaps.items() if gap < _SAME_SPOT and in_sight(each, other)]
            if not near:
                kept[each.id] = replace(each, included=True)
                continue
            other = min(near, key=lambda other: (gaps[other], other.id))
            if each.names:  # two names for one spot
                kept[other.id] = replace(other, names=tuple(dict.fromkeys(other.names + each.names)))
            elif each.id in self._placed:
                faults.append(f"{each.id} and {other.id} are less than {_SAME_SPOT} m apart. Move one")
        self.refuse(faults)
        return [kept.get(id) or replace(each, names=(), included=False) for id, each in self._known.items()]

    def refuse(self, faults: Sequence[str]) -> None:
        _refuse(self._source, faults)

    def _candidates(self) -> list[Waypoint]:
        """What the user asked for comes first, and what was left out before comes last."""
        found = [
            each
            for each in self._known.values()
            if each.id not in self._removed
            and (each.included or each.id in self._placed or GENERATED.fullmatch(each.id))
        ]
        return sorted(
            found, key=lambda each: (each.id not in self._placed, not each.names, not each.included)
        )

    def _is_wanted(self, waypoint: Waypoint) -> bool:
        return waypoint.id in self._placed or bool(waypoint.names)


def unturned(
    earlier: Sequence[Waypoint], occupancy: OccupancyMap, places: Places, source: Path
) -> list[Waypoint]:
    """A version 1 graph in Nav2's frame. Each waypoint stays on its pixel, with its id and its name."""
    corner = complex(*occupancy.origin)

    def turned_back(each: Waypoint) -> Waypoint:
        there = corner + cmath.rect(1, -occupancy.ignored_yaw) * (complex(each.x, each.y) - corner)
        return replace(each, x=round(there.real, 6), y=round(there.imag, 6))

    stale = {(each.x, each.y): turned_back(each) for each in earlier}
    _refuse(
        source,
        [
            f"the position of {name} is turned by the yaw of the map's origin, which Nav2 ignores. Write "
            f"[{stale[at].x:.3f}, {stale[at].y:.3f}]"
            for name, at in (*places.move.items(), *places.add.items())
            if at in stale and math.dist(at, (stale[at].x, stale[at].y)) > occupancy.resolution
        ],
    )
    return list(map(turned_back, earlier))


def _unmarked(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-")


def _refuse(source: Path, faults: Sequence[str]) -> None:
    if len(faults) == 1:
        raise InputError(f"{source}: {faults[0]}.")
    if faults:
        raise InputError(
            "\n".join([f"{source} has {len(faults)} faults:", *(f"  {each}." for each in faults)])
        )
