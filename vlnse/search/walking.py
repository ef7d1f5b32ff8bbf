"""Walks many ensembles through a prefix tree at once, a level at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Bools, Doubles, Floats
from vlnse.ensemble.action_space import best_option
from vlnse.ensemble.vote import Vote, probabilities, vote
from vlnse.search.tree import STOP, UNKNOWN, Level, Places, PrefixTree

Team: TypeAlias = tuple[int, ...]  # an ensemble, as its members' places among the contenders, in order
Stepper: TypeAlias = Callable[[int, int, Places], tuple[Floats, Floats, Places]]  # as Chunk.step

COHORT = 32_768  # walkers that vote together; more would only fall out of the cache


class Endings(NamedTuple):
    rows: Places  # (ensembles, episodes): each walk's row in `scores`
    scores: Doubles  # (distinct walks, metrics)


class _Cohort(NamedTuple):
    """A walker is one ensemble in one episode. These n have ensembles of one size."""

    teams: Places  # (n,)
    members: Places  # (size, n)
    nodes: Places  # (n,)
    stops: Floats  # (steps, n): STOP's probability at each step so far, if the action space walks back
    found: Bools  # (steps, n), likewise: whether the best object was the episode's target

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
        ended = [each.only(mask) for each, mask in zip(cohorts, ending, strict=True)]
        numbers, own_scores = _endings(tree, depth, ended)
        for each, own in zip(ended, numbers, strict=True):
            rows[each.teams, tree.levels[depth].episodes[each.nodes]] = sum(map(len, scores)) + own
        scores.append(own_scores)
        return [each.only(~mask) for each, mask in zip(cohorts, ending, strict=True)]

    cohorts, depth, space = list(_cohorts(teams, len(tree.episodes))), 0, tree.first
    while cohorts:
        _fill(tree, depth, cohorts, step, pool)
        cohorts, children = _follow(tree, depth, cohorts, rule, pool)
        stopping = [to == STOP for to in children]
        if not space.may_move(depth + 1, limits.min()):
            stopping = [
                own | ~space.may_move(depth + 1, limits[c.teams])
                for own, c in zip(stopping, cohorts, strict=True)
            ]
        cohorts = end(depth, cohorts, stopping)
        cohorts = [
            each._replace(nodes=to[~own]) for each, to, own in zip(cohorts, children, stopping, strict=True)
        ]
        if forget and depth:
            tree.forget(depth - 1)
        depth += 1
        if depth in space.most_steps(limits):
            cohorts = end(depth, cohorts, [space.most_steps(limits[each.teams]) == depth for each in cohorts])
        cohorts = [each for each in cohorts if len(each.nodes)]
    return Endings(rows, np.concatenate(scores))


def _endings(tree: PrefixTree, depth: int, ended: Sequence[_Cohort]) -> tuple[list[Places], Doubles]:
    """The Scores of the distinct walks, and each walker's row among them."""
    if not tree.first.walks_back:
        reached = np.zeros(len(tree.levels[depth].parents), bool)
        for each in ended:
            reached[each.nodes] = True
        numbers = reached.cumsum() - 1
        return [numbers[each.nodes] for each in ended], tree.endings(depth, np.flatnonzero(reached))
    # A walk has no revisits, so walkers at one prefix whose STOP peaked at the same step go back together.
    nodes, stops = np.concatenate([each.nodes for each in ended]), np.hstack([each.stops for each in ended])
    peaks = stops.argmax(0) if len(nodes) else 0
    at_each_step = np.hstack([each.found for each in ended])
    found = at_each_step[peaks, np.arange(len(nodes))] if len(nodes) else np.zeros(0, bool)
    walks = 2 * (nodes.astype(np.int64) * (depth + 1) + peaks) + found
    _, first, numbers = np.unique(walks, return_index=True, return_inverse=True)
    ways = [tree.space(depth, nodes.item(each)).way_back(stops[:, each].tolist()) for each in first]
    return np.split(numbers, np.cumsum([len(each.nodes) for each in ended])[:-1]), tree.score(
        depth, nodes[first], ways, found[first].tolist()
    )


def _cohorts(teams: Sequence[Team], episodes: int) -> Iterator[_Cohort]:
    for _, group in groupby(range(len(teams)), key=lambda place: len(teams[place])):
        places = np.array(list(group), np.int32)
        members = np.array([teams[place] for place in places], np.int32).T
        count = len(places) * episodes
        for first in range(0, count, COHORT):
            nodes, own = np.divmod(np.arange(first, min(first + COHORT, count), dtype=np.int32), len(places))
            stops = np.empty((0, len(nodes)), np.float32)
            yield _Cohort(places[own], members.take(own, axis=1), nodes, stops, np.empty(stops.shape, bool))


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


def _finds(level: Level, cohort: _Cohort) -> Bools:
    """(n,): whether each walker's best object at this step is its target."""
    targets = level.targets[cohort.nodes]
    found: Bools = targets != UNKNOWN
    if not (found.any() and level.object_scores.size):
        return np.zeros_like(found)
    scores = level.object_scores.take(level.rows.take(_cells(level, cohort)[:, found]), axis=0)
    reads = np.isfinite(scores[:, :, :1])
    found[found] = reads[:, :, 0].any(0) & (best_option(np.where(reads, scores, 0).sum(0)) == targets[found])
    return found


def _follow(
    tree: PrefixTree, depth: int, cohorts: Sequence[_Cohort], rule: Vote, pool: Executor
) -> tuple[list[_Cohort], list[Places]]:
    """The walkers after this step, and each one's next prefix, or STOP."""
    level = tree.levels[depth]

    def decide(cohort: _Cohort) -> tuple[_Cohort, Places]:
        votes = vote(level.scores.take(level.rows.take(_cells(level, cohort)), axis=0), rule)
        if tree.first.walks_back:
            chances = probabilities(votes, len(cohort.members), rule)
            stop = chances[np.arange(len(votes)), level.choices[cohort.nodes] - 1]
            cohort = cohort._replace(
                stops=np.vstack([cohort.stops, stop]), found=np.vstack([cohort.found, _finds(level, cohort)])
            )
        return cohort, cohort.nodes.astype(np.int64) * level.width + best_option(votes)

    cohorts, choices = zip(*pool.map(decide, cohorts), strict=True)
    taken = np.zeros(level.children.shape, bool)
    for each in choices:
        taken.ravel()[each] = True
    tree.branch(depth, *np.nonzero(taken & (level.children == UNKNOWN)))
    return list(cohorts), [level.children.take(each) for each in choices]
