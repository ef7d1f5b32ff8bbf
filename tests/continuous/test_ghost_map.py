"""The map's routes, and what it does with an agent that goes its own way."""

import math

import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra

from vlnse.base.errors import InputError
from vlnse.ensemble.ghost_map import GhostMap

ORIGIN, EAST, NORTH = (0.0, 0.0, 0.0), (2.0, 0.0, 0.0), (0.0, 2.0, 0.0)


@pytest.mark.parametrize("seed", range(20))
def test_routes_are_shortest_and_of_those_have_the_fewest_nodes(seed):
    """On a grid, with standing still, so that many routes are equally long."""
    random, known, here, attempted = np.random.default_rng(seed), GhostMap(), ORIGIN, None
    for _ in range(25):
        around = [(here[0] + x, here[1] + y, 0.0) for x, y in random.integers(-2, 3, (3, 2)).tolist()]
        known = known.after(here, around, attempted)
        ghost = known.ghosts[random.integers(len(known.ghosts))] if known.ghosts else None
        if attempted := ghost and ghost.id:
            here = ghost.position if random.random() < 0.7 else known.nodes[ghost.front]
    lengths = np.zeros(known.distances.shape)
    for one, other in known.edges:
        lengths[one, other] = math.dist(known.nodes[one], known.nodes[other]) + 1e-6
    expected = dijkstra(lengths, directed=False)
    np.testing.assert_allclose(known.distances + 1e-6 * known.hops, expected, rtol=0, atol=1e-7)
    for goal in range(len(known.nodes)):
        route = [len(known.nodes) - 1, *known.route(goal)]
        assert (lengths + lengths.T)[route[:-1], route[1:]].sum() == pytest.approx(
            expected[-1, goal], abs=1e-9
        )


def test_a_waypoint_half_a_metre_away_never_becomes_a_ghost():
    for turn in np.linspace(0, 7, 200):
        assert (
            not GhostMap()
            .after((3.1, -7.7, 0), [(3.1 + math.sin(turn) / 2, -7.7 + math.cos(turn) / 2, 0)], "")
            .ghosts
        )


def test_an_agent_that_goes_its_own_way():
    known = GhostMap().after(ORIGIN, [EAST, NORTH], None).after(EAST, [(4.0, 0.0, 0.0)], "g0")

    def after(here, attempted):
        following = known.after(here, [], attempted)
        return [each.id for each in following.ghosts], following.edges[-1][0]

    assert after((0.0, 1.0, 0.0), "g1") == (["g2"], 0)  # it was blocked on the way
    assert after((0.1, 2.0, 0.0), "") == (["g2"], 0)  # it stands on a ghost, which counts as its choice
    assert after((0.1, 0.0, 0.0), "") == (["g1", "g2"], 0)  # it went back
    assert after((9.0, 9.0, 0.0), "") == (["g1", "g2"], 1)
    for here, attempted, cause in [
        ((9.0, 9.0, 0.0), "g2", r"10\.3 m from the route there"),
        (EAST, "g0", "none of the last decision's options"),
        ((2000.0, 0.0, 0.0), "", "the limit is 100 m"),
    ]:
        with pytest.raises(InputError, match=cause):
            after(here, attempted)
