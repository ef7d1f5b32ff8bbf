"""A site's waypoints, from the graph that `vlnse site map` wrote."""

from __future__ import annotations

import hashlib
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from vlnse_client.errors import UsageError

_SUFFIX = "_connectivity.json"


@dataclass(frozen=True)
class Site:
    folder: Path
    scan: str  # the building's name
    positions: dict[str, tuple[float, float]]  # by waypoint id
    neighbours: dict[str, list[str]]
    names: dict[str, str]  # of those that have one
    other_names: dict[str, list[str]] = field(default_factory=dict)  # of those that have several

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Site:
        folder = Path(folder).expanduser()
        files = list(folder.glob(f"connectivity/[!.]*{_SUFFIX}"))
        if len(files) != 1:
            raise UsageError(
                f"{folder} has {len(files)} graphs in connectivity/, not one. Give the folder that "
                "`vlnse site map` wrote."
            )
        try:
            entries = json.loads(files[0].read_bytes())
            ids = [str(entry["image_id"]) for entry in entries]
            kept = {id: entry for id, entry in zip(ids, entries) if entry.get("included", True)}
            positions = {id: (float(entry["pose"][3]), float(entry["pose"][7])) for id, entry in kept.items()}
            neighbours = {
                id: [other for other, edge in zip(ids, entry["unobstructed"]) if edge and other in kept]
                for id, entry in kept.items()
            }
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{files[0]} is not a navigation graph, or is damaged: {error!r}") from None
        if not kept:
            raise UsageError(f"{files[0]} has no waypoints.")
        names = {id: str(entry["name"]) for id, entry in kept.items() if entry.get("name")}
        others = {id: entry["other_names"] for id, entry in kept.items() if entry.get("other_names")}
        return cls(folder, files[0].name.removesuffix(_SUFFIX), positions, neighbours, names, others)

    @property
    def checksum(self) -> str:
        """Equal only for the same waypoints, edges and names. A site's bundle records it."""
        parts = self.positions, self.neighbours, self.names, self.other_names
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def names_of(self, id: str) -> list[str]:
        return [self.names[id], *self.other_names.get(id, ())] if id in self.names else []

    def all_names(self) -> set[str]:
        return {name for id in self.names for name in self.names_of(id)}

    def nearest(self, x: float, y: float) -> str:
        """The nearer end of the nearest edge. The nearest waypoint is more often behind a wall."""

        def gaps(edge: tuple[str, str]) -> tuple[float, float]:
            start, end = (complex(*self.positions[id]) - complex(x, y) for id in edge)
            share = 0.0 if start == end else min(max((start / (start - end)).real, 0), 1)
            return round(abs(start + share * (end - start)), 6), abs(start)

        edges = ((here, there) for here, others in self.neighbours.items() for there in (here, *others))
        return min(edges, key=gaps)[0]

    def bearing(self, here: str, there: str) -> float:
        """The yaw of the way from one to the other."""
        (x, y), (to_x, to_y) = self.positions[here], self.positions[there]
        return math.atan2(to_y - y, to_x - x)

    def label(self, id: str) -> str:
        names = " / ".join(self.names_of(id)) or id
        return id if names == id else f"{names} ({id})"
