"""The search over routes, and the choice among their ends."""

from itertools import combinations, pairwise
from typing import get_args

import numpy as np
import pytest

from tests.members import make_member
from vlnse.base.errors import InputError
from vlnse.evaluation.planned import PlanCase, calibrate_plans
from vlnse.planning.planner import Planner, Request
from vlnse.planning.ranking import Ends, Sign, pick
from vlnse.planning.routes import BEAM, Building, NotFiniteError, explore_together
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.graph import Graph
from vlnse.world.metrics import SUCCESS_RADIUS
from vlnse.world.simulator import Pose, follow, observe


class Noise:
    def __init__(self, graph, size=1.0):
        views = np.random.default_rng(0).random((len(graph.viewpoints), 36, 32), np.float32)
        self.graph, self.views = graph, views * np.float32(size)

    parts = {}

    def panorama(self, scan, viewpoint):
        return self.views[self.graph.index[viewpoint]]


def maze(seed, count=30):
    """Viewpoints at random, joined if they are close. Some are cut off, and some have many neighbours."""
    positions = np.random.default_rng(seed).random((count, 3)) * [12, 12, 0.5]
    joined = (np.linalg.norm(positions[:, None] - positions, axis=2) < 3) & ~np.eye(count, dtype=bool)
    graph = Graph("maze", [f"v{number}" for number in range(count)], positions, joined)
    return Building(graph, Noise(graph))


def planner_of(*archs, **settings):
    return Planner(
        torch_ensemble([make_member(arch, seed=seed, **settings) for seed, arch in enumerate(archs)])
    )


def request_in(building, planner, text="go past the sofa and stop", start=None):
    busiest = int(building.graph.joined.sum(1).argmax())
    return Request(
        planner.ensemble.tokenize(text, False), building, Pose(busiest if start is None else start, 14)
    )


def routes_for(planner, *requests):
    states = planner.ensemble.start([each.instruction for each in requests])
    return explore_together(planner.ensemble, list(map(planner.explore, requests, states)))


def names(route):
    return tuple(seen.viewpoint for seen in route.seen)


@pytest.mark.parametrize("archs", [("prevalent", "envdrop"), ("hamt", "prevalent"), ("duet", "duet")])
def test_each_route_has_the_scores_of_walking_it_alone_for_one_step_each(archs, monkeypatch):
    planner, building = planner_of(*archs, max_moves=4), maze(0)
    ensemble, request, stepped = planner.ensemble, request_in(building, planner), []
    step_work = ensemble.step_work
    with monkeypatch.context() as patch:
        patch.setattr(
            ensemble, "step_work", lambda *round: stepped.append(len(round[0])) or step_work(*round)
        )
        [routes] = routes_for(planner, request)
    assert sum(stepped) == len(routes) == len(set(map(names, routes))) > 2 * BEAM
    assert (len(stepped), max(stepped)) == (5, BEAM)

    for route in routes[::3]:
        way, [state], expected = names(route), ensemble.start([request.instruction]), []
        assert len(set(way)) == len(way)
        poses = [request.start, *follow(building.graph, request.start, way[1:])]
        for pose, following in zip(poses, [*way[1:], None], strict=True):
            [outcome] = ensemble.step([state], [observe(*building, pose)])
            state, choice = outcome.state, [*outcome.state.space.options, None].index(following)
            expected.append((np.log(outcome.probabilities[choice]), outcome.member_scores[:, choice].mean()))
        np.testing.assert_allclose([*route.moves, route.stop], expected, atol=1e-4)


@pytest.mark.parametrize("arch", ["hamt", "duet"])
def test_routes_may_use_all_the_moves_that_the_members_allow(arch):
    positions = np.arange(30)[:, None] * np.array([1.0, 0, 0])
    joined = np.abs(np.subtract.outer(np.arange(30), np.arange(30))) == 1
    corridor, planner = (
        Graph("hall", list(map(str, range(30))), positions, joined),
        planner_of(arch, max_moves=7),
    )
    [routes] = routes_for(planner, request_in(Building(corridor, Noise(corridor)), planner, start=0))
    assert [len(route.moves) for route in routes] == list(range(8))


def test_a_plan_does_not_depend_on_the_others_in_its_batch():
    planner = planner_of("duet", max_moves=3)
    requests = [request_in(maze(seed), planner, "turn left . " * (1 + seed)) for seed in range(3)]
    for request, together in zip(requests, planner.try_routes(requests), strict=True):
        [alone] = planner.try_routes([request])
        assert alone.routes == together.routes
        np.testing.assert_allclose([*alone.signs.values()], [*together.signs.values()], atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_destinations_lie_apart_and_come_with_their_shortest_ways(seed):
    planner, building = planner_of("prevalent", max_moves=5), maze(seed)
    graph, request = building.graph, request_in(building, planner, start=seed)
    found = planner.plan(request, 4)
    assert 1 <= len(found) <= 4
    for each in found:
        way = [seed, *(graph.index[name] for name in each.path)]
        assert graph.viewpoints[way[-1]] == each.viewpoint and all(map(graph.joined.item, pairwise(way)))
        length = np.linalg.norm(np.diff(graph.positions[way], axis=0), axis=1).sum()
        assert each.metres == pytest.approx(length) == graph.distances[seed, way[-1]]
        assert each.chance is None and 0 < each.support <= 1 + 1e-9
    for pair in combinations([graph.index[each.viewpoint] for each in found], 2):
        assert graph.distances[pair] >= SUCCESS_RADIUS


def test_from_a_viewpoint_with_no_way_out_the_plan_is_to_stay():
    graph, planner = Graph("cell", ["only"], np.zeros((1, 3)), np.zeros((1, 1), bool)), planner_of("duet")
    assert planner.plan(request_in(Building(graph, Noise(graph)), planner)) == [("only", [], 0, 1, None)]


def test_scores_that_are_not_finite_are_refused():
    planner, graph = planner_of("prevalent"), maze(0).graph
    with pytest.raises(NotFiniteError, match=r"viewpoint v\d+ are not finite"):
        planner.plan(request_in(Building(graph, Noise(graph, np.inf)), planner))


def ends_at(places, signs):
    """Along a corridor. The members' other signs are all alike."""
    others = {name: 0 * places for name in get_args(Sign) if name != "speaker"}
    return Ends([], np.arange(len(places)), others | signs, np.abs(places[:, None] - places), words=9)


def test_ends_that_agree_outweigh_a_likelier_one_that_stands_alone():
    places = np.array([0.0, 10, 12, 14, 30])
    signs = {"moves": np.log([0.35, 0.2, 0.15, 0.2, 0.1])}
    picks = pick(ends_at(places, signs), {"moves": 1}, 9)
    assert [each.route for each in picks] == [2, 0, 4]
    assert [each.support for each in picks] == pytest.approx([0.55, 0.35, 0.1])


def test_of_two_ends_that_succeed_alike_the_plan_takes_the_nearer():
    places = np.array([0.0, 6, 8])
    signs = {"moves": np.log([0.02, 0.48, 0.5]), "metres": places}
    [best] = pick(ends_at(places, signs), {"moves": 1}, 1)
    assert (best.route, best.support) == (1, pytest.approx(0.98))


def made_up_cases(count, weights, seed=0):
    random, cases = np.random.default_rng(seed), []
    for number in range(count):
        size = random.integers(3, 12)
        signs = dict(zip(weights, random.normal(0, 1, (len(weights), size)), strict=True))
        meant = int((sum(weights[name] * signs[name] for name in signs) + random.gumbel(size=size)).argmax())
        ends = ends_at(10.0 * np.arange(size), signs)
        cases.append(PlanCase(ends, np.arange(size) == meant, meant, str(number // 3)))
    return cases


def test_the_fit_finds_the_true_weights_and_chances():
    weights = {"moves": 1.5, "hops": -0.5, "stop": 0, "speaker": 1}
    fitted, quality = calibrate_plans(made_up_cases(1200, weights))
    assert fitted.with_speaker.weights == pytest.approx(dict.fromkeys(get_args(Sign), 0) | weights, abs=0.15)
    assert "speaker" not in fitted.members.weights and quality.calibration_error < 0.05
    errors = []
    for case in made_up_cases(200, weights, seed=1):
        truth = {each.route: each.support for each in pick(case.ends, weights, 99)}
        picks = pick(case.ends, fitted.with_speaker.weights, 3)
        errors += list(np.subtract(fitted.with_speaker.chances(picks), [truth[each.route] for each in picks]))
    assert np.abs(errors).mean() < 0.04


def test_plans_that_never_succeed_give_no_fit():
    lost = [
        each._replace(meant=None, succeeds=each.succeeds & False) for each in made_up_cases(60, {"moves": 1})
    ]
    with pytest.raises(InputError, match="nothing shows how to rank"):
        calibrate_plans(lost)
