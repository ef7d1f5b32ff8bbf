import math

import pytest

from tests.world.building import VIEWPOINTS, nodes, save
from vlnse.base.errors import InputError
from vlnse.world.graph import graph_file, load_graph


def test_distances_follow_edges_between_included_viewpoints(graph):
    assert graph.viewpoints == VIEWPOINTS
    a = graph.index["a"]
    assert graph.distances[a].tolist() == [0, 4, 6, 2, 7, 10, math.inf]
    assert graph.hops[a].tolist() == [0, 1, 2, 1, 2, 2, math.inf]
    assert [graph.viewpoints[v] for v in graph.shortest_path(a, graph.index["e"])] == ["a", "d", "e"]
    assert graph.shortest_path(a, a) == [a]
    assert graph.shortest_path(a, graph.index["island"]) is None


def test_neighbours_take_the_nearest_view(graph):
    around = graph.neighbours[graph.index["d"]]
    assert [graph.viewpoints[v] for v in around.viewpoints] == ["a", "c", "e"]
    assert around.views.tolist() == [18, 15, 24]
    assert around.headings == pytest.approx([math.pi, math.pi / 2, 0])
    assert around.elevations == pytest.approx([0, 0, math.atan2(3, 4)])
    assert len(graph.neighbours[graph.index["island"]].viewpoints) == 0


def test_two_viewpoints_in_one_place_stay_joined(data):
    listed = nodes()
    listed[2]["pose"] = listed[1]["pose"]
    save(graph_file(data, "house"), listed)
    graph = load_graph(data, "house")
    assert (graph.distances[0, 1], graph.hops[0, 1]) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unobstructed": [False] * 8}, "b is unobstructed towards a, but not the other way"),
        ({"unobstructed": [True]}, "a has 1 `unobstructed` values"),
        ({"image_id": "b"}, "lists viewpoint b 2 times"),
        ({"pose": [0, 0, 0]}, "1.pose: .* at least 16"),
        ({"pose": [math.nan] * 16}, "finite"),
        ({"pose": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 5, 6, 1, 1]}, "row by row"),
    ],
)
def test_a_faulty_graph_is_refused(data, change, message):
    listed = nodes()
    listed[1].update(change)
    save(graph_file(data, "house"), listed)
    with pytest.raises(InputError, match=message):
        load_graph(data, "house")
