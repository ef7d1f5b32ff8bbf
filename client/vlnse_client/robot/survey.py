"""Driving to every waypoint, and saving photos there as `vlnse features` reads them."""

from __future__ import annotations

import json
import math
import shutil
from collections import deque
from collections.abc import Collection
from pathlib import Path

from vlnse_client.robot.interface import NeedsHelp, Pose
from vlnse_client.robot.site import Site
from vlnse_client.robot.trip import VIEW_ANGLE, Trip

VERSION = 1  # of the file beside a photo


def survey(trip: Trip, photos: Path) -> None:
    """It skips waypoints that have photos, unless they have been moved since."""
    site, folder = trip.site, photos / trip.site.scan
    folder.mkdir(parents=True, exist_ok=True)
    waiting = {id for id in site.positions if not _is_done(folder, id, site.positions[id])}
    missed: dict[str, str] = {}
    trip.update(state="surveying")
    here = site.nearest(*trip.pose()[:2])
    while waiting:
        before, there = _next_stop(site, here, waiting)
        trip.update(path=(there,), message=f"{len(waiting)} of {len(site.positions)} waypoints to go.")
        waiting.remove(there)
        try:
            shots = _photograph(trip, there, site.bearing(before, there))
        except NeedsHelp as error:
            if error.reason != "unreachable":
                raise
            missed[there] = str(error)
            continue
        _save(trip, folder, there, shots)
        trip.update(visited=(*trip.status.visited, there), path=())
        here = there
    if missed:
        first = next(iter(missed.values()))
        raise NeedsHelp("unreachable", f"No photos at {', '.join(missed)}. {first} Survey again to add them.")
    trip.update(state="surveyed", message=f"{folder} has photos of all {len(site.positions)} waypoints.")


def _next_stop(site: Site, here: str, waiting: Collection[str]) -> tuple[str, str]:
    """The last edge of the way to the waiting waypoint that is fewest moves away."""
    edges, seen = deque([(here, here)]), {here}
    while edges:
        before, there = edges.popleft()
        if there in waiting:
            return before, there
        edges.extend((there, other) for other in site.neighbours[there] if other not in seen)
        seen.update(site.neighbours[there])
    return here, min(waiting)  # in a graph of several parts


def _photograph(trip: Trip, waypoint: str, yaw: float) -> list[tuple[Pose, bytes]]:
    if trip.settings.camera == "panorama":
        trip.drive(waypoint, yaw)
        return [trip.look()]
    first = round(yaw / VIEW_ANGLE)
    return [trip.look_towards(waypoint, (first + turn) * VIEW_ANGLE) for turn in range(12)]


def _files(folder: Path, waypoint: str) -> list[Path]:
    return [path for path in folder.iterdir() if waypoint == (path.name if path.is_dir() else path.stem)]


def _is_done(folder: Path, waypoint: str, position: tuple[float, float]) -> bool:
    """Photos that do not say where they were taken are somebody else's, and stay."""
    if all(path.suffix == ".json" for path in _files(folder, waypoint)):
        return False
    notes = [path for path in (folder / f"{waypoint}.json", folder / waypoint / "00.json") if path.exists()]
    taken_at = (json.loads(path.read_bytes()).get("waypoint", position) for path in notes)
    return all(math.dist(each, position) < 0.01 for each in taken_at)


def _save(trip: Trip, folder: Path, waypoint: str, shots: list[tuple[Pose, bytes]]) -> None:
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
    for old in sorted(_files(folder, waypoint), key=lambda path: path.suffix == ".json"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    if ring:
        draft.rename(folder / waypoint)
        return
    for file in files:
        file.rename(folder / file.name)
    draft.rmdir()
