"""The map, the history, and the cases that their authors leave open."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

from tests.members import make_member, sharp_member
from vlnse.base.errors import InputError
from vlnse.bundle.scripts import random_walk
from vlnse.bundle.self_check import Script, play
from vlnse.ensemble.action_space import MapActionSpace
from vlnse.ensemble.topological_map import MAX_NODES
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.observation import Observation

PLACES = {"a": (0, 0, 0), "b": (0, 2, 0), "c": (2, 2, 0), "d": (2, 0, 0), "e": (6, 2, 0), "far": (0, 9, 0)}


def at(viewpoint, *ids, places=PLACES):
    positions = np.array([places[name] for name in (viewpoint, *ids)], float)
    blank = np.zeros(len(ids))
    return Observation(
        0.0, 0.0, ids, np.zeros((len(ids), 1), np.float32), blank, blank, None, viewpoint, positions
    )


def after(*observations):
    space = MapActionSpace()
    for seen in observations:
        space = space.after(seen)
    return space


def choosing(space, option, max_moves=14, stops=None):
    scores = np.float32([each == option for each in (*space.options, None)])
    return space.decide(scores, max_moves, stops or [0.0] * (space.steps - 1) + [1.0])


def test_a_far_choice_goes_through_visited_places_only():
    space = after(at("a", "b", "d"), at("b", "a", "c", "far"), at("c", "b", "d", "e"), at("e", "c"))
    assert space.options == ["d", "far"]
    assert choosing(space, "far").path == ["c", "b", "far"]
    assert choosing(space, "d").path == ["c", "d"]
    assert choosing(space, None, stops=[0.4, 0.1, 0.4, 0.2]).path == ["c", "b", "a"]  # d is as short a way


def test_the_limit_stops_it_and_it_still_walks_back():
    space = after(at("a", "b"), at("b", "a", "c"), at("c", "b", "e"))
    assert choosing(space, "e", max_moves=3).path == ["e"]
    decision = choosing(space, "e", max_moves=2, stops=[0.1, 0.3, 0.2])
    assert (decision.stop_reason, decision.path, decision.choice) == ("move_limit", ["b"], 1)


def test_a_revisit_replaces_what_was_noted_there():
    space = after(at("a", "b"), at("b", "a", "c"), at("a", "b"))
    assert choosing(space, None, stops=[0.9, 0.5, 0.1]).path == ["b"]


def test_no_candidates_mean_stop_only_on_a_map_without_unvisited_places():
    assert choosing(after(at("a")), None).stop_reason == "no_candidates"
    assert choosing(after(at("a", "b", "d"), at("b")), "d").path == ["a", "d"]


def test_a_place_that_was_never_a_candidate_is_joined_to_the_last():
    space = after(at("a", "b", "d"), at("b", "a"), at("far"))
    assert choosing(space, "d").path == ["b", "a", "d"]
    assert space.map.distances[space.map.numbers["far"], space.map.numbers["d"]] == 7 + 2 + 2


def test_ids_that_are_reused_are_refused_and_drift_is_not():
    space = after(at("a", "b"))
    assert space.after(at("b", "a", "c", places=PLACES | {"b": (0.6, 2.4, 0)})).options == ["c"]
    with pytest.raises(InputError, match=r"'a' is 4.0 m from the one given before. Are ids being reused"):
        space.after(at("b", "a", places=PLACES | {"a": (0, 4, 0)}))
    with pytest.raises(InputError, match="where the agent stands"):
        space.after(at("b", "b"))
    assert (space.steps, space.options) == (1, ["b"])


def test_the_map_has_a_limit_and_counts_as_memory():
    places = {str(number): (number / 10, 0, 0) for number in range(MAX_NODES + 1)}
    full = after(at(*list(places)[:-1], places=places))
    assert full.nbytes > 12 * MAX_NODES**2 > 1000 * after(at("a", "b")).nbytes
    with pytest.raises(InputError, match=f"the limit is {MAX_NODES}"):
        full.after(at("1", str(MAX_NODES), places=places))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(0, 10_000))
def test_routes_are_the_shortest_through_visited_places(seed):
    random = np.random.default_rng(seed)
    places = {str(number): random.uniform(0, 10, 3) for number in range(14)}
    joined = np.triu(random.random((14, 14)) < 0.25, 1)
    joined, points = joined | joined.T, np.array([*places.values()])
    space, here, visited = MapActionSpace(), 0, np.zeros(14, bool)
    while True:
        before, distances = space, space.map.distances.copy()
        space = space.after(at(str(here), *map(str, np.flatnonzero(joined[here])), places=places))
        np.testing.assert_array_equal(before.map.distances, distances)  # states are immutable
        visited[here] = True
        if not space.options:
            break
        lengths = np.linalg.norm(points - points[:, None], axis=2) * joined * visited[:, None]
        shortest = dijkstra(lengths, indices=here)
        for option, name in enumerate(space.options):
            path = [here, *map(int, space.path_to(option))]
            assert sum(lengths[hop] for hop in pairwise(path)) == pytest.approx(shortest[int(name)])
            assert space.map.hops[space.map.trail[-1], space.map.numbers[name]] == len(path) - 1
        here = int(random.choice(space.options))


@pytest.mark.parametrize("on_a_grid", [False, True])
def test_routes_stay_the_shortest_when_places_see_each_other_from_one_side(on_a_grid):
    """The robot also goes back to visited places, and sees others from there than it did before."""
    for seed in range(40):
        random = np.random.default_rng(seed)
        cells = np.column_stack([*np.divmod(random.permutation(16)[:12], 4), np.zeros(12)])
        points = 0.7 * cells if on_a_grid else random.uniform(0, 10, (12, 3))
        places = {str(number): point for number, point in enumerate(points)}
        space, here, visited, joined = MapActionSpace(), 0, np.zeros(12, bool), np.zeros((12, 12), bool)
        for _ in range(12):
            seen = [each for each in np.flatnonzero(random.random(12) < 0.25) if each != here]
            space = space.after(at(str(here), *map(str, seen), places=places))
            visited[here] = joined[here, seen] = joined[seen, here] = True
            lengths = np.linalg.norm(points - points[:, None], axis=2) * joined * visited[:, None]
            shortest, names, start = (
                dijkstra(lengths, indices=here),
                list(space.map.numbers),
                space.map.trail[-1],
            )
            for node, name in enumerate(names):
                path = [here, *(int(names[each]) for each in space.map.route(start, node))]
                assert len(set(path)) == len(path) == space.map.hops[start, node] + 1
                assert all(lengths[hop] for hop in pairwise(path))
                assert sum(lengths[hop] for hop in pairwise(path)) == pytest.approx(shortest[int(name)])
                assert space.map.distances[start, node] == pytest.approx(shortest[int(name)])
            here = int(random.choice(names))


def test_hamts_history_follows_the_robot_and_not_the_advice():
    ensemble = torch_ensemble([sharp_member("hamt")])
    first, second = random_walk(np.random.default_rng(0), 32, [3, 1], True)

    def arriving(viewpoint, position, before=first):
        positions = np.vstack([position, second.positions[1:]])
        script = Script(
            "walk past the sofa", [before, replace(second, viewpoint=viewpoint, positions=positions)]
        )
        return play(ensemble, [script])[0][1]

    scores = [arriving(first.ids[each], first.positions[1 + each]) for each in range(3)]
    scores.append(arriving(first.viewpoint, first.positions[0]))
    assert min(np.abs(one - other).max() for one, other in pairwise(scores)) > 1e-4
    # A place that was no candidate counts as one in its direction.
    np.testing.assert_allclose(arriving("elsewhere", first.positions[2]), scores[1], rtol=0, atol=1e-6)


def test_a_duet_votes_only_with_duets():
    assert torch_ensemble(
        [make_member(arch) for arch in ("hamt", "prevalent", "envdrop")]
    ).spec.needs_viewpoint
    with pytest.raises(InputError, match=r"duet-0 \(duet\) and hamt-0 \(hamt\) cannot vote together"):
        torch_ensemble([make_member("hamt"), make_member("duet")])


@pytest.mark.parametrize(("arch", "cap"), [("duet", 8), ("hamt", 10)])
def test_a_robot_may_go_on_past_the_table_of_steps(arch, cap):
    ensemble = torch_ensemble([make_member(arch, step_rows=10, max_moves=cap)])
    script = Script("go", random_walk(np.random.default_rng(0), 32, [2] * 13, True))
    assert np.isfinite(play(ensemble, [script])[0][-1]).all()
    with pytest.raises(ValueError, match=f"allows {cap}"):
        make_member(arch, step_rows=10, max_moves=cap + 1)
