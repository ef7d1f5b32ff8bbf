"""Walks a graph as the Matterport3D simulator does with discretised views."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, Observation, nearest_view

_HEADINGS: list[float] = VIEW_HEADINGS.tolist()
_ELEVATIONS: list[float] = VIEW_ELEVATIONS.tolist()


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


def move(graph: Graph, pose: Pose, candidate: int) -> Pose:
    """Go to a neighbour, given by its place among the candidates, facing the view that showed it."""
    neighbours = graph.neighbours[pose.viewpoint]
    return Pose(neighbours.viewpoints.item(candidate), neighbours.views.item(candidate))


def observe(graph: Graph, features: ViewFeatures, pose: Pose) -> Observation:
    viewpoint, view = pose
    _, views, headings, elevations = graph.neighbours[viewpoint]
    panorama = features.panorama(graph.scan, graph.viewpoints[viewpoint])
    heading = _HEADINGS[view]
    return Observation(
        heading, _ELEVATIONS[view], panorama.take(views, axis=0), headings - heading, elevations, panorama
    )


class Simulator:
    """A batch of episodes, a row each. The caller decides when each one ends."""

    def __init__(
        self, split_graphs: Mapping[str, Graph], features: ViewFeatures, episodes: Sequence[Episode]
    ) -> None:
        self.features = features
        self.episodes = episodes
        self.graphs = [split_graphs[episode.scan] for episode in episodes]  # by row
        self.walks = [[start_pose(split_graphs[episode.scan], episode)] for episode in episodes]

    def observe(self, rows: Sequence[int]) -> list[Observation]:
        return [observe(self.graphs[row], self.features, self.walks[row][-1]) for row in rows]

    def move(self, row: int, candidate: int) -> None:
        self.walks[row].append(move(self.graphs[row], self.walks[row][-1], candidate))
