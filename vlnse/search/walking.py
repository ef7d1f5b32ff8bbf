"""Walks many ensembles through a prefix tree at once, a level at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Bools, Doubles, Floats
from vlnse.ensemble.spec import Vote
from vlnse.ensemble.vote import vote
from vlnse.search.tree import STOP, UNKNOWN, Level, Places, PrefixTree

Team: TypeAlias = tuple[int, ...]  # an ensemble, as its members' places among the candidates, in order
Stepper: TypeAlias = Callable[
    [int, int, Places], tuple[Floats, Places]
]  # depth, member, nodes to scores, slots

COHORT = 32_768  # walkers that vote together; more would only fall out of the cache


class Endings(NamedTuple):
    rows: Places  # (ensembles, episodes): each walk's row in `scores`
    scores: Doubles  # (distinct walks, 8)


class _Cohort(NamedTuple):
    """A walker is one ensemble in one episode. These n have ensembles of one size."""

    teams: Places  # (n,)
    members: Places  # (size, n)
    nodes: Places  # (n,)

    def only(self, kept: Bools) -> "_Cohort":
        return self if kept.all() else _Cohort(*(each.compress(kept, axis=-1) for each in self))


def walk(
    tree: PrefixTree,
    teams: Sequence[Team],
    max_moves: Sequence[int],
    rule: Vote,
    step: Stepper,
    pool: Executor,
    forget: bool,
) -> Endings:
    """`max_moves` is by member. `step` is asked only for what the tree lacks."""
    limits = np.array([max(max_moves[member] for member in team) for team in teams])
    rows = np.empty((len(teams), len(tree.episodes)), np.int32)
    scores: list[Doubles] = []

    def end(depth: int, cohorts: Sequence[_Cohort], ending: Sequence[Bools]) -> list[_Cohort]:
        ended = [(each.teams[mask], each.nodes[mask]) for each, mask in zip(cohorts, ending, strict=True)]
        level = tree.levels[depth]
        reached = np.zeros(len(level.parents), bool)
        for _, nodes in ended:
            reached[nodes] = True
        numbers = sum(map(len, scores)) + reached.cumsum() - 1
        for own, nodes in ended:
            rows[own, level.episodes[nodes]] = numbers[nodes]
        scores.append(tree.endings(depth, np.flatnonzero(reached)))
        return [each.only(~mask) for each, mask in zip(cohorts, ending, strict=True)]

    cohorts, depth = list(_cohorts(teams, len(tree.episodes))), 0
    while cohorts:
        _fill(tree, depth, cohorts, step, pool)
        children = _follow(tree, depth, cohorts, rule, pool)
        cohorts = end(depth, cohorts, [each == STOP for each in children])
        cohorts = [each._replace(nodes=to[to != STOP]) for each, to in zip(cohorts, children, strict=True)]
        if forget and depth:
            tree.forget(depth - 1)
        depth += 1
        if depth in limits:
            cohorts = end(depth, cohorts, [limits[each.teams] == depth for each in cohorts])
        cohorts = [each for each in cohorts if len(each.nodes)]
    return Endings(rows, np.concatenate(scores))


def _cohorts(teams: Sequence[Team], episodes: int) -> Iterator[_Cohort]:
    for _, group in groupby(range(len(teams)), key=lambda place: len(teams[place])):
        places = np.array(list(group), np.int32)
        members = np.array([teams[place] for place in places], np.int32).T
        count = len(places) * episodes
        for first in range(0, count, COHORT):
            nodes, own = np.divmod(np.arange(first, min(first + COHORT, count), dtype=np.int32), len(places))
            yield _Cohort(places[own], members.take(own, axis=1), nodes)


def _cells(level: Level, cohort: _Cohort) -> Places:
    """(size, n) places in the flattened `level.rows`."""
    cells: Places = cohort.nodes.astype(np.int64) * level.rows.shape[1] + cohort.members
    return cells


def _fill(tree: PrefixTree, depth: int, cohorts: Sequence[_Cohort], step: Stepper, pool: Executor) -> None:
    """Run each member, once, at the prefixes where an ensemble needs its scores for the first time."""
    level = tree.levels[depth]
    needed = np.zeros(level.rows.shape, bool)
    for cohort in cohorts:
        needed.ravel()[_cells(level, cohort)] = True
    needed &= level.rows == UNKNOWN
    counts = needed.sum(0)
    members = [member for member in np.argsort(-counts).tolist() if counts[member]]  # the longest jobs first
    nodes = [np.flatnonzero(needed[:, member]) for member in members]
    results = pool.map(partial(step, depth), members, nodes)
    tree.record(
        depth, [(member, own, *result) for member, own, result in zip(members, nodes, results, strict=True)]
    )


def _follow(
    tree: PrefixTree, depth: int, cohorts: Sequence[_Cohort], rule: Vote, pool: Executor
) -> list[Places]:
    """Each walker's next prefix, or STOP."""
    level = tree.levels[depth]

    def decide(cohort: _Cohort) -> tuple[Places, Places, Floats]:
        votes = vote(level.scores.take(level.rows.take(_cells(level, cohort)), axis=0), rule)
        choices = cohort.nodes.astype(np.int64) * tree.width + votes.argmax(1)
        # Walkers whose votes peak at the same place go on together, so one of them speaks for all.
        lowest = choices.min()
        speakers = np.full(choices.max() - lowest + 1, -1, np.int32)
        speakers[choices - lowest] = np.arange(len(choices))
        speakers = speakers[speakers >= 0]
        return choices, choices[speakers], votes[speakers]

    choices, distinct, votes = zip(*pool.map(decide, cohorts), strict=True)
    taken, first = np.unique(np.concatenate(distinct), return_index=True)
    new = level.children.take(taken) == UNKNOWN
    tree.branch(depth, taken[new] // tree.width, np.concatenate(votes)[first[new]])
    return [level.children.take(each) for each in choices]
