"""From the routes that were tried to the best destinations, each with its chance of being right.

A softmax over weighted signs gives each of the R routes its share of being the one that was meant. A
place is right if it is near the goal, so its *support* is the sum of the shares of the ends near it.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field, FiniteFloat

from vlnse.base.arrays import Doubles, Floats, Ints
from vlnse.base.files import Record
from vlnse.ensemble.confidence import logistic
from vlnse.planning.routes import ROUNDING, Route
from vlnse.world.graph import Graph
from vlnse.world.metrics import SUCCESS_RADIUS

Sign: TypeAlias = Literal[
    "moves", "mean_move", "worst_move", "first_move", "last_move", "stop",  # the vote's log-probabilities
    "move_scores", "stop_score",  # the members' mean scores, which a softmax has not levelled
    "progress", "hops", "log_hops", "metres", "log_metres", "metres_by_words", "detour", "is_shortest",
    "speaker",
]  # fmt: skip
_TYPICAL: tuple[Sign, ...] = ("moves", "stop", "stop_score", "hops", "log_metres")  # see `_evidence`
CHANCE_INPUTS = 8 + len(_TYPICAL)
_OWN_SHARE = 0.1  # counts again, so that of places with the same support the likeliest end wins


class Ranking(Record):
    weights: dict[Sign, FiniteFloat]
    # A logistic regression on `Pick.evidence`, with its constant last. None if it was not fitted.
    chance: list[FiniteFloat] | None = Field(
        default=None, min_length=CHANCE_INPUTS + 1, max_length=CHANCE_INPUTS + 1
    )

    def chances(self, picks: Sequence["Pick"]) -> list[float | None]:
        """No destination is given a better chance than those before it."""
        if self.chance is None:
            return [None] * len(picks)
        each = logistic(np.array([pick.evidence for pick in picks]) @ self.chance[:-1] + self.chance[-1])
        return list(np.minimum.accumulate(each).tolist())


class PlanCalibration(Record):
    members: Ranking
    with_speaker: Ranking | None = None


# For an ensemble that has not been calibrated. They assume nothing of how long routes are.
UNFITTED = Ranking(weights={"moves": 0.3, "stop": 0.5, "detour": -0.5, "speaker": 0.4})


class Ends(NamedTuple):
    """All that ranking needs of one plan's routes."""

    routes: list[list[int]]  # each one's viewpoints, from the start
    viewpoints: Ints  # (R,), the last of each
    signs: Mapping[Sign, Doubles]  # (R,) each
    gaps: Doubles  # (R, R), metres between the ends, along the graph
    words: int  # of the instruction


class Pick(NamedTuple):
    route: int
    support: float
    evidence: Doubles  # (CHANCE_INPUTS,)


def ends_of(routes: Sequence[Route], graph: Graph, words: int, spoken: Floats | None) -> Ends:
    """The first route is the one that stays at the start. `spoken` is the speaker's (R, L - 1)."""
    walks = [[graph.index[seen.viewpoint or ""] for seen in route.seen] for route in routes]
    ends = np.array([walk[-1] for walk in walks])
    moves = [[move.log_probability for move in route.moves] or [0.0] for route in routes]
    hops, metres = np.array([(len(route.moves), route.metres) for route in routes]).T
    detour = metres - graph.distances[ends[0], ends]
    signs: dict[Sign, Doubles] = {
        "moves": np.array([sum(own) for own in moves]),
        "mean_move": np.array([sum(own) / len(own) for own in moves]),
        "worst_move": np.array([min(own) for own in moves]),
        "first_move": np.array([own[0] for own in moves]),
        "last_move": np.array([own[-1] for own in moves]),
        "stop": np.array([route.stop.log_probability for route in routes]),
        "move_scores": np.array([sum(move.score for move in route.moves) for route in routes], float),
        "stop_score": np.array([route.stop.score for route in routes]),
        "progress": np.array([route.progress for route in routes]),
        "hops": hops,
        "log_hops": np.log1p(hops),
        "metres": metres,
        "log_metres": np.log1p(metres),
        "metres_by_words": np.log1p(metres) * np.log(words),
        "detour": detour,
        "is_shortest": (detour <= ROUNDING).astype(float),
    }
    if spoken is not None:
        signs["speaker"] = spoken.sum(1, dtype=float)
    return Ends(walks, ends, signs, graph.distances[np.ix_(ends, ends)], words)


def pick(ends: Ends, weights: Mapping[Sign, float], count: int) -> list[Pick]:
    """Up to `count` ends, best first. Each adds the most expected SPL, and is not near an earlier one."""
    near = ends.gaps < SUCCESS_RADIUS
    # The SPL of going to each end (rows), were each the goal (columns). By support alone, plans overshoot.
    way = ends.signs["metres"] - ends.signs["detour"] + ROUNDING
    spl = near * np.minimum(1, way / way[:, None])
    merits = sum((weights.get(name, 0) * sign for name, sign in ends.signs.items()), np.zeros(len(near)))
    shares, left, picks = _shares(merits), np.ones(len(near), bool), list[Pick]()
    while left.any() and len(picks) < count:
        best = int(np.where(left, spl @ (shares * left) + _OWN_SHARE * shares, -1).argmax())
        picks.append(Pick(best, float(near[best] @ shares), _evidence(ends, merits, best, not picks)))
        left &= ~near[best]
    return picks


def _evidence(ends: Ends, merits: Doubles, route: int, is_first: bool) -> Doubles:
    """Shares are relative, so they do not show that no route fits. The supporting routes' own signs do."""
    gaps, shares = ends.gaps[route], _shares(merits)
    near = gaps < SUCCESS_RADIUS
    # Its support, the same in a tighter and a wider circle, and under a ranking that is half as sure.
    supports = np.clip(
        [near @ shares, (gaps < 2) @ shares, (gaps < 5) @ shares, near @ _shares(merits / 2)], 1e-4, 1 - 1e-4
    )
    typical = [_shares(merits[near]) @ ends.signs[name][near] for name in _TYPICAL]
    counts = np.log([len(gaps), near.sum(), ends.words])
    return np.array([*np.log(supports / (1 - supports)), *counts, is_first, *typical])


def _shares(merits: Doubles) -> Doubles:
    shares: Doubles = np.exp(merits - np.logaddexp.reduce(merits))
    return shares
