"""Plan each of a split's episodes before moving: to measure a planner, and to fit its ranking."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.errors import InputError
from vlnse.evaluation.calibration import Quality, folds_of, groups_of, judge, logistic_regression
from vlnse.evaluation.walks import Evaluation, read_instructions
from vlnse.planning.planner import DESTINATIONS, Planner, Request
from vlnse.planning.ranking import CHANCE_INPUTS, Ends, PlanCalibration, Ranking, Sign, pick
from vlnse.planning.routes import Building
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.metrics import SUCCESS_RADIUS, score_walk
from vlnse.world.simulator import Simulator, start_pose
from vlnse.world.splits import Split

BATCH = 16  # episodes that plan together, with several routes each
_SIGN_RIDGE, _CHANCE_RIDGE = 5.0, 10.0  # on standardised inputs


class PlanCase(NamedTuple):
    """One episode."""

    ends: Ends
    succeeds: Bools  # (R,), at each route's end
    meant: int | None  # of the routes that succeed, the one most like the true path
    group: str  # as in `calibration.Case`
    familiar: bool = False


def evaluate_plans(
    planner: Planner,
    split: Split,
    features: ViewFeatures,
    advance: Callable[[int], None] = lambda count: None,
) -> Evaluation:
    """The agent takes the shortest way to each plan's first destination. The routes tried cost it nothing."""
    requests = _requests(planner, split, features)
    world = Simulator(split.graphs, features, split.episodes)
    chances: list[float | None] = [None] * len(requests)
    for row, ends in _tried(planner, requests, advance):
        [best] = planner.destinations(requests[row], ends, 1)
        world.move(row, best.path)
        chances[row] = best.chance
    truncated = sum(each.instruction.truncated for each in requests)
    unfamiliar = sum(bool(each.instruction.unfamiliar) for each in requests)
    return Evaluation(split, world.walks, truncated, unfamiliar, chances, world.named, planned=True)


def plan_cases(
    planner: Planner,
    split: Split,
    features: ViewFeatures,
    trained_on: Container[str],
    advance: Callable[[int], None],
) -> list[PlanCase]:
    cases, groups = {}, groups_of(split)
    for row, ends in _tried(planner, _requests(planner, split, features), advance):
        episode = split.episodes[row]
        graph = split.graphs[episode.scan]
        succeeds = graph.distances[graph.index[episode.path[-1]], ends.viewpoints] < SUCCESS_RADIUS
        likeness = {
            route: score_walk(graph, episode, ends.routes[route]).ndtw
            for route in np.flatnonzero(succeeds).tolist()
        }
        meant = max(likeness, key=likeness.__getitem__, default=None)
        cases[row] = PlanCase(ends, succeeds, meant, groups[row], episode.scan in trained_on)
    return [cases[row] for row in sorted(cases)]


def calibrate_plans(cases: Sequence[PlanCase]) -> tuple[PlanCalibration, Quality]:
    """With a speaker it fits one ranking that hears it and one that does not, and judges the first."""
    signs = list(cases[0].ends.signs)
    members, quality = _calibrate(cases, [sign for sign in signs if sign != "speaker"])
    with_speaker, quality = _calibrate(cases, signs) if "speaker" in signs else (None, quality)
    quality.require_skill()
    return PlanCalibration(members=members, with_speaker=with_speaker), quality


def _calibrate(cases: Sequence[PlanCase], signs: list[Sign]) -> tuple[Ranking, Quality]:
    cases, helpers, folds = folds_of(cases)
    chances, succeeded = np.zeros((len(cases), 1)), np.zeros(len(cases), bool)
    for others, places in folds:
        fitted = _fit(others, helpers, signs)
        for place in places:
            picks = pick(cases[place].ends, fitted.weights, 1)
            chances[place], succeeded[place] = fitted.chances(picks), cases[place].succeeds[picks[0].route]
    return _fit(cases, helpers, signs), judge(list(chances), succeeded)


def _fit(cases: Sequence[PlanCase], helpers: Sequence[PlanCase], signs: list[Sign]) -> Ranking:
    """`helpers` succeed more often, so they help to weigh the signs and not to fit the chance."""
    weights = dict(zip(signs, _weigh([*cases, *helpers], signs).tolist(), strict=True))
    table = np.array(
        [
            [*each.evidence, case.succeeds[each.route]]
            for case in cases
            for each in pick(case.ends, weights, DESTINATIONS)
        ]
    )
    chance = logistic_regression(table[:, :-1], table[:, -1], np.full(CHANCE_INPUTS, _CHANCE_RIDGE))
    return Ranking(weights=weights, chance=chance)


def _weigh(cases: Sequence[PlanCase], signs: list[Sign]) -> Doubles:
    """A conditional logit, by Newton's method: the weights under which the meant routes are likeliest."""
    # Each route's signs less the meant route's, with the episodes one after another.
    tables = [(np.stack([case.ends.signs[sign] for sign in signs], 1), case.meant) for case in cases]
    differences = [table - table[meant] for table, meant in tables if meant is not None]
    if not differences:
        raise InputError(
            "Hardly a route that the members tried ends near its goal, so nothing shows how to rank routes. "
            "Train the members for longer, or calibrate on more episodes."
        )
    counts, design = [len(each) for each in differences], np.concatenate(differences)
    firsts, spread = np.cumsum(counts) - counts, np.maximum(design.std(0), 0.05)
    design, weights, penalty = design / spread, np.zeros(len(signs)), _SIGN_RIDGE * np.eye(len(signs))

    def loss(weights: Doubles) -> float:
        return float(np.logaddexp.reduceat(design @ weights, firsts).sum() + weights @ penalty @ weights / 2)

    for _ in range(12):
        merits = design @ weights
        shares = np.exp(merits - np.logaddexp.reduceat(merits, firsts).repeat(counts))
        means = np.add.reduceat(design * shares[:, None], firsts)
        curvature = (design.T * shares) @ design - means.T @ means + penalty
        step, before = np.linalg.solve(curvature, means.sum(0) + penalty @ weights), loss(weights)
        while loss(weights - step) > before + 1e-6:  # a full step can overshoot where signs have long tails
            step /= 2
        weights -= step
    fitted: Doubles = weights / spread
    return fitted


def _requests(planner: Planner, split: Split, features: ViewFeatures) -> list[Request]:
    split.require_plannable()
    check_features(planner.ensemble.spec.features, features, split)
    graphs = [split.graphs[episode.scan] for episode in split.episodes]
    return [
        Request(instruction, Building(graph, features), start_pose(graph, episode))
        for instruction, graph, episode in zip(
            read_instructions(planner.ensemble, split), graphs, split.episodes, strict=True
        )
    ]


def _tried(
    planner: Planner, requests: Sequence[Request], advance: Callable[[int], None]
) -> Iterator[tuple[int, Ends]]:
    """By the episode's place. Like lengths share batches, which spares padding."""
    order = sorted(range(len(requests)), key=lambda row: requests[row].instruction.length)
    for first in range(0, len(order), BATCH):
        rows = order[first : first + BATCH]
        yield from zip(rows, planner.try_routes([requests[row] for row in rows]), strict=True)
        advance(len(rows))
