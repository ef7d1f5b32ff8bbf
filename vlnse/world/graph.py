"""A building's navigation graph, read from a Matterport3D connectivity file."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.base.files import parse, read_json
from vlnse.world.observation import nearest_view


class Neighbours(NamedTuple):
    """The moves from one viewpoint, in the order of the connectivity file."""

    viewpoints: Ints  # (C,)
    views: Ints  # (C,), the view of the panorama that shows each
    headings: Doubles  # (C,), in the map's frame, in [0, 2 pi)
    elevations: Doubles  # (C,)


class Graph:
    """Viewpoints are numbered by their place in `viewpoints`. Tables are computed on first use."""

    def __init__(self, scan: str, viewpoints: Sequence[str], positions: Doubles, joined: Bools) -> None:
        self.scan = scan
        self.viewpoints = list(viewpoints)
        self.index = {viewpoint: number for number, viewpoint in enumerate(viewpoints)}
        self.positions = positions  # (V, 3), z up
        self.joined = joined  # (V, V), True where there is an edge

    @cached_property
    def neighbours(self) -> list[Neighbours]:
        sources, targets = np.nonzero(self.joined)
        dx, dy, dz = (self.positions[targets] - self.positions[sources]).T
        headings = np.arctan2(dx, dy) % (2 * np.pi)
        elevations = np.arctan2(dz, np.hypot(dx, dy))
        columns = (targets.copy(), nearest_view(headings, elevations), headings, elevations)
        for column in columns:
            column.flags.writeable = False  # observations share these
        bounds = np.cumsum(self.joined.sum(axis=1))[:-1]
        return list(map(Neighbours, *(np.split(column, bounds) for column in columns)))

    @cached_property
    def distances(self) -> Doubles:
        """(V, V) metres along the graph; infinite between parts that are not connected."""
        return self._search(unweighted=False)[0]

    @cached_property
    def hops(self) -> Doubles:
        """(V, V) fewest moves; infinite between parts that are not connected."""
        return self._search(unweighted=True)[0]

    @cached_property
    def digest(self) -> str:
        content = [self.scan, self.viewpoints, self.positions.tolist(), np.argwhere(self.joined).tolist()]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def pieces(self) -> list[list[str]]:
        """The groups of viewpoints between which there is no way, largest first."""
        pieces: dict[int, list[str]] = {}
        for viewpoint, first in zip(self.viewpoints, np.isfinite(self.hops).argmax(axis=1), strict=True):
            pieces.setdefault(first, []).append(viewpoint)
        return sorted(pieces.values(), key=len, reverse=True)

    def shortest_path(self, start: int, goal: int) -> list[int] | None:
        """The viewpoints from `start` to `goal`, both included, or None if there is no way."""
        path = [goal]
        while path[-1] != start:
            if (previous := self.predecessors.item(start, path[-1])) < 0:
                return None
            path.append(previous)
        return path[::-1]

    @cached_property
    def predecessors(self) -> Ints:
        """(V, V): the viewpoint before the second on the shortest path from the first; negative if none."""
        return self._search(unweighted=False)[1]

    def _search(self, unweighted: bool) -> tuple[Doubles, Ints]:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        sources, targets = np.nonzero(self.joined)
        lengths = np.linalg.norm(self.positions[targets] - self.positions[sources], axis=1)
        ends = (sources.astype(np.int32), targets.astype(np.int32))
        edges = csr_array((lengths, ends), shape=self.joined.shape)
        distances, predecessors = dijkstra(edges, unweighted=unweighted, return_predecessors=True)
        return distances, predecessors


class _Node(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    image_id: str
    pose: Annotated[list[FiniteFloat], Field(min_length=16, max_length=16)]
    included: bool = True
    unobstructed: list[bool]


def graph_file(data: Path, scan: str) -> Path:
    return data / "connectivity" / f"{scan}_connectivity.json"


def load_graphs(data: Path) -> dict[str, Graph]:
    """Of every building in a data folder."""
    pattern = graph_file(data, "*")
    scans = [path.name.removesuffix(pattern.name[1:]) for path in pattern.parent.glob(pattern.name)]
    if not scans:
        raise InputError(f"There is no {pattern}, so {data} holds no building. Check --data.")
    return {scan: load_graph(data, scan) for scan in sorted(scans)}


def load_graph(data: Path, scan: str) -> Graph:
    path = graph_file(data, scan)
    if not path.is_file():
        raise InputError(
            f"Building {scan} has no graph: {path} is missing. Check --data; `vlnse data fetch` downloads "
            "Matterport3D's graphs."
        )
    if isinstance(value := read_json(path), dict):
        raise InputError(
            f"{path} holds a JSON object, where a list with an entry for each viewpoint belongs."
        )
    nodes = parse(list[_Node], value, path)
    _check_nodes(nodes, path)
    kept = [number for number, node in enumerate(nodes) if node.included]
    viewpoints = [nodes[number].image_id for number in kept]
    joined = np.array([node.unobstructed for node in nodes], bool)[np.ix_(kept, kept)]
    np.fill_diagonal(joined, False)
    if len(one_way := np.argwhere(joined & ~joined.T)):
        source, target = (viewpoints[number] for number in one_way[0])
        raise InputError(
            f"{path}: {source} is unobstructed towards {target}, but not the other way. "
            "Edges have no direction, so mark both ends."
        )
    return Graph(scan, viewpoints, np.array([nodes[number].pose[3:12:4] for number in kept]), joined)


def _check_nodes(nodes: Sequence[_Node], path: Path) -> None:
    if not any(node.included for node in nodes):
        raise InputError(f'{path} has no viewpoint with "included": true.')
    viewpoint, count = Counter(node.image_id for node in nodes).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} lists viewpoint {viewpoint} {count} times. Give each its own image_id.")
    for node in nodes:
        if len(node.unobstructed) != len(nodes):
            raise InputError(
                f"{path}: viewpoint {node.image_id} has {len(node.unobstructed)} `unobstructed` values. "
                f"It needs one for each of the file's {len(nodes)} viewpoints."
            )
        if any(node.pose[12:15]):
            raise InputError(
                f"{path}: the pose of {node.image_id} does not end in 0, 0, 0, 1. Write the 4 x 4 matrix "
                "row by row, with x, y and z at places 3, 7 and 11, counting from 0."
            )
