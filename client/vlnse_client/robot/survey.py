"""Driving to every waypoint, and saving photos there as `vlnse features` reads them."""

from __future__ import annotations

import json
import math
import shutil
from collections import defaultdict, deque
from collections.abc import Collection
from pathlib import Path

from vlnse_client.robot.interface import NeedsHelp, Pose
from vlnse_client.robot.site import Site
from vlnse_client.robot.trip import VIEW_ANGLE, Trip

VERSION = 1  # of the file beside a photo


def survey(trip: Trip, photos: Path) -> None:
    """It skips waypoints that have photos, unless they have been moved since.

    It drives edge by edge. Sent straight to a far waypoint, the planner would use doors that the user closed.
    """
    site, folder = trip.site, photos / trip.site.scan
    trip.update(state="surveying")
    folder.mkdir(parents=True, exist_ok=True)
    files, waiting = _files_by_waypoint(folder), set()
    for id, position in site.positions.items():
        trip.check_cancelled()
        if not _is_done(files[id], position):
            waiting.add(id)
    missed, faults = set(), []
    blocked: set[frozenset[str]] = set()  # edges
    here = site.nearest(*trip.pose()[:2])
    while way := _way_to_nearest(site, here, waiting, blocked):
        trip.update(path=tuple(way), message=f"{len(waiting)} of {len(site.positions)} waypoints to go.")
        if way[0] != here and not _is_at(trip, here):  # at the start, or where a blocked edge left it
            trip.drive(here, trip.pose().yaw)
        for number, there in enumerate(way, 1):
            shots = None
            try:
                if there in waiting:
                    shots = _photograph(trip, there, site.bearing(here, there))
                else:
                    trip.drive(there, site.bearing(here, there))
            except NeedsHelp as error:
                if error.reason != "unreachable":
                    raise
                faults.append(str(error))
                if there != here and not _is_at(trip, there):
                    blocked.add(frozenset((here, there)))
                    break
                missed |= waiting & {there}
            if shots:
                _save(trip, folder, there, shots, files[there])
            waiting.discard(there)
            trip.update(visited=(*trip.status.visited, there), path=tuple(way[number:]))
            here = there
    if missed := missed | waiting:
        cause = faults[0] if faults else "No edge leads there."
        ids = ", ".join(id for id in site.positions if id in missed)
        raise NeedsHelp("unreachable", f"No photos at {ids}. {cause} Survey again to add them.")
    trip.update(state="surveyed", message=f"{folder} has photos of all {len(site.positions)} waypoints.")


def _is_at(trip: Trip, waypoint: str) -> bool:
    return math.dist(trip.pose()[:2], trip.site.positions[waypoint]) <= trip.settings.goal_tolerance


def _way_to_nearest(
    site: Site, here: str, waiting: Collection[str], blocked: Collection[frozenset[str]]
) -> list[str]:
    """The waypoints to drive to, up to the waiting one that is fewest moves away. Empty if there is none."""
    queue, came_from = deque([here]), {here: here}
    while queue:
        if (there := queue.popleft()) in waiting:
            way = [there]
            while came_from[way[-1]] != here:
                way.append(came_from[way[-1]])
            return way[::-1]
        for other in site.neighbours[there]:
            if other not in came_from and frozenset((there, other)) not in blocked:
                came_from[other] = there
                queue.append(other)
    return []


def _photograph(trip: Trip, waypoint: str, yaw: float) -> list[tuple[Pose, bytes]]:
    if trip.settings.camera == "panorama":
        trip.drive(waypoint, yaw)
        return [trip.look()]
    first = round(yaw / VIEW_ANGLE)
    return [trip.look_towards(waypoint, (first + turn) * VIEW_ANGLE) for turn in range(12)]


def _files_by_waypoint(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in folder.iterdir():
        files[path.name if path.is_dir() else path.stem].append(path)
    return files


def _is_done(files: list[Path], position: tuple[float, float]) -> bool:
    """Photos that do not say where they were taken are somebody else's, and stay."""
    if all(path.suffix == ".json" for path in files):
        return False
    for note in (path if path.suffix == ".json" else path / "00.json" for path in files):
        try:
            taken_at = json.loads(note.read_bytes()).get("waypoint", position) if note.exists() else position
            if math.dist(taken_at, position) >= 0.01:
                return False
        except (AttributeError, TypeError, ValueError):
            raise NeedsHelp("error", f"{note} is damaged. Delete its photos, and survey again.") from None
    return True


def _save(
    trip: Trip, folder: Path, waypoint: str, shots: list[tuple[Pose, bytes]], older: list[Path]
) -> None:
    """By renaming, so that a robot that loses power leaves no half ring, nor a photo without its yaw."""
    draft, ring = folder / f".{waypoint}.partial", len(shots) > 1
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    files = []
    for number, (pose, picture) in enumerate(shots):
        yaw = math.remainder(pose.yaw + trip.settings.camera_yaw, math.tau)
        note = json.dumps({"version": VERSION, "yaw": yaw, "waypoint": trip.site.positions[waypoint]})
        for suffix, content in (
            ("json", note.encode()),
            ("png" if picture[1:4] == b"PNG" else "jpg", picture),
        ):
            files.append(draft / f"{f'{number:02}' if ring else waypoint}.{suffix}")
            files[-1].write_bytes(content)
    for old in sorted(older, key=lambda path: path.suffix == ".json"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    if ring:
        draft.rename(folder / waypoint)
        return
    for file in files:
        file.rename(folder / file.name)
    draft.rmdir()
