"""Walks a graph as the Matterport3D simulator does with discretised views."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from vlnse.base.arrays import Floats
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, Observation, Part, nearest_view

_HEADINGS: list[float] = VIEW_HEADINGS.tolist()
_ELEVATIONS: list[float] = VIEW_ELEVATIONS.tolist()


class Panoramas(Protocol):
    """A file of view features, or those that a bundle carries."""

    @property
    def parts(self) -> Mapping[str, Callable[[str, Observation], Part]]: ...

    def panorama(self, scan: str, viewpoint: str) -> Floats: ...


class Pose(NamedTuple):
    viewpoint: int  # in the graph's numbering
    view: int  # the view of the panorama that the agent faces

    @property
    def heading(self) -> float:
        return _HEADINGS[self.view]

    @property
    def elevation(self) -> float:
        return _ELEVATIONS[self.view]


def start_pose(graph: Graph, episode: Episode) -> Pose:
    return Pose(graph.index[episode.path[0]], int(nearest_view(episode.heading, 0.0)))


def follow(graph: Graph, pose: Pose, path: Sequence[str]) -> list[Pose]:
    """The pose at each viewpoint of a path. The agent arrives facing the view that showed it."""
    poses = []
    for name in path:
        neighbours, there = graph.neighbours[pose.viewpoint], graph.index[name]
        pose = Pose(there, neighbours.views.item(neighbours.viewpoints.tolist().index(there)))
        poses.append(pose)
    return poses


def observe(graph: Graph, features: Panoramas, pose: Pose) -> Observation:
    viewpoint, view = pose
    neighbours, views, headings, elevations = graph.neighbours[viewpoint]
    names, around = graph.viewpoints, neighbours.tolist()
    panorama = features.panorama(graph.scan, names[viewpoint])
    parts: dict[str, Part] = {}
    seen = Observation(
        _HEADINGS[view],
        _ELEVATIONS[view],
        [names[each] for each in around],
        panorama.take(views, axis=0),
        headings - _HEADINGS[view],
        elevations,
        panorama,
        names[viewpoint],
        graph.positions.take([viewpoint, *around], axis=0),
        parts,
    )
    for name, source in features.parts.items():
        parts[name] = source(graph.scan, seen)
    return seen


class Simulator:
    """A batch of episodes, a row each. The caller decides when each one ends."""

    def __init__(
        self, split_graphs: Mapping[str, Graph], features: Panoramas, episodes: Sequence[Episode]
    ) -> None:
        self.features = features
        self.episodes = episodes
        self.graphs = [split_graphs[episode.scan] for episode in episodes]  # by row
        self.walks = [[start_pose(split_graphs[episode.scan], episode)] for episode in episodes]
        self.named: list[str | None] = [None] * len(episodes)  # the object that each gave as its answer

    def observe(self, rows: Sequence[int]) -> list[Observation]:
        return [observe(self.graphs[row], self.features, self.walks[row][-1]) for row in rows]

    def move(self, row: int, path: Sequence[str]) -> None:
        self.walks[row] += follow(self.graphs[row], self.walks[row][-1], path)

    def visited(self, row: int) -> set[str]:
        return {self.graphs[row].viewpoints[pose.viewpoint] for pose in self.walks[row]}
