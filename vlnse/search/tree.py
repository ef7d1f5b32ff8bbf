"""Every path prefix that some ensemble has walked, with the members' scores at its end.

A prefix is a list of steps. A level holds the N prefixes of one length, and W is the most choices at any.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vlnse.base.arrays import Doubles, Floats
from vlnse.ensemble.action_space import ActionSpace
from vlnse.search.storage import load_arrays, save_arrays
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.metrics import score_walk, scores_kind
from vlnse.world.objects import OBJECTS
from vlnse.world.observation import Observation
from vlnse.world.simulator import Pose, follow, observe, start_pose
from vlnse.world.splits import Split

Places: TypeAlias = NDArray[np.signedinteger[Any]]  # 32 bits wide where there are many

UNKNOWN, STOP = -1, -2


@dataclass
class Level:
    episodes: Places  # (N,)
    parents: Places  # (N,), in the level before
    poses: Places  # (N, 2)
    hops: Places  # (N, most hops): the viewpoints of the move from the parent, then UNKNOWN
    choices: Places  # (N,): the options there, and STOP
    children: Places  # (N, W): where each choice leads in the next level, or STOP, or UNKNOWN
    endings: Doubles  # (N, metrics): the Scores of a walk that ends here, or NaN
    targets: Places  # (N,): where the episode's target is among the objects in view, or UNKNOWN
    rows: Places  # (N, M): each member's row in the three arrays below, or UNKNOWN
    scores: Floats  # (rows, W), with -inf in the padding
    object_scores: Floats  # (rows, K), likewise. All -inf for a member that reads no objects
    tickets: Places  # (rows,): the member's state after that step

    @property
    def width(self) -> int:
        return int(self.children.shape[1])


class PrefixTree:
    def __init__(self, split: Split, features: ViewFeatures, first: ActionSpace, members: int, file: Path):
        """It goes on from `file` if that exists. `first` is the action space before any step."""
        self.episodes, self.first, self.members, self.file = split.episodes, first, members, file
        self.graphs = [split.graphs[episode.scan] for episode in split.episodes]
        self._metrics = len(scores_kind(split.episodes[0])._fields)
        self._spaces: dict[int, dict[int, ActionSpace]] = defaultdict(dict)  # by depth and node, as needed
        shown: dict[tuple[Graph, int], Floats] = {}  # a viewpoint's candidates look the same from any pose

        @cache
        def seen(graph: Graph, pose: Pose) -> Observation:
            own = observe(graph, features, pose)
            first = shown.setdefault((graph, pose.viewpoint), own.features)
            return own if first is own.features else replace(own, features=first)

        self._seen = seen
        self.levels: list[Level] = []
        if file.exists():
            saved = load_arrays(file)
            self.levels = [Level(**saved[str(depth)]) for depth in range(len(saved))]
        else:
            poses = map(start_pose, self.graphs, self.episodes)
            self._grow(0, [(place, place, first, [pose]) for place, pose in enumerate(poses)])

    def save(self) -> None:
        save_arrays(self.file, {str(depth): vars(level) for depth, level in enumerate(self.levels)})

    def space(self, depth: int, node: int) -> ActionSpace:
        """At the step that is taken at the end of this prefix."""
        if (known := self._spaces[depth].get(node)) is None:
            level = self.levels[depth]
            before = self.space(depth - 1, level.parents.item(node)) if depth else self.first
            seen = self._seen(self.graphs[level.episodes[node]], Pose(*level.poses[node].tolist()))
            self._spaces[depth][node] = known = before.after(seen)
        return known

    def tickets_before(self, depth: int, nodes: Places, member: int) -> Places:
        """Of the states in which a member arrives at these prefixes."""
        parents = self.levels[depth].parents[nodes]
        if depth == 0:
            return -1 - parents.astype(np.int64)
        before = self.levels[depth - 1]
        tickets: Places = before.tickets[before.rows[parents, member]]
        return tickets

    def record(self, depth: int, steps: Sequence[tuple[int, Places, Floats, Floats, Places]]) -> None:
        """Keep each (member, nodes, scores, object scores, tickets)."""
        level = self.levels[depth]
        count = len(level.tickets)
        for member, nodes, *_ in steps:
            level.rows[nodes, member] = count + np.arange(len(nodes))
            count += len(nodes)
        level.scores = np.concatenate([level.scores, *(step[2] for step in steps)])
        level.object_scores = reduce(_joined, (step[3] for step in steps), level.object_scores)
        level.tickets = np.concatenate([level.tickets, *(step[4] for step in steps)])

    def branch(self, depth: int, nodes: Places, choices: Places) -> None:
        """Find where each of these distinct choices leads."""
        level = self.levels[depth]
        first = len(self.levels[depth + 1].parents) if depth + 1 < len(self.levels) else 0
        moves = choices < level.choices[nodes] - 1
        level.children[nodes, choices] = np.where(moves, first + moves.cumsum() - 1, STOP)
        nodes, added = nodes[moves], []
        columns = (nodes, choices[moves], level.episodes[nodes], level.poses[nodes])
        for node, choice, episode, pose in zip(*(each.tolist() for each in columns), strict=True):
            space = self.space(depth, node)
            added.append(
                (episode, node, space, follow(self.graphs[episode], Pose(*pose), space.path_to(choice)))
            )
        self._grow(depth + 1, added)

    def endings(self, depth: int, nodes: Places) -> Doubles:
        """(n, metrics): the Scores of walks that end at these distinct prefixes."""
        level = self.levels[depth]
        new = nodes[np.isnan(level.endings[nodes, 0])]
        level.endings[new] = self.score(depth, new, [()] * len(new))
        return level.endings[nodes]

    def score(
        self, depth: int, nodes: Places, ways_back: Sequence[Sequence[str]], found: Sequence[bool] = ()
    ) -> Doubles:
        """(n, metrics): of walks through these prefixes and then those paths. Some `found` their targets."""
        hops, above = [], nodes
        for level in self.levels[depth::-1]:
            hops.append(level.hops[above])
            above = level.parents[above]
        scores = np.empty((len(nodes), self._metrics))
        for row, (episode, walk) in enumerate(
            zip(above.tolist(), np.hstack(hops[::-1]).tolist(), strict=True)
        ):
            graph = self.graphs[episode]
            walk = [each for each in walk if each != UNKNOWN] + [graph.index[each] for each in ways_back[row]]
            named = self.episodes[episode].target if found and found[row] else None
            scores[row] = score_walk(graph, self.episodes[episode], walk, named=named)
        return scores

    def forget(self, depth: int) -> None:
        """Free all of a level but its paths, once no ensemble will come this way again."""
        level = self.levels[depth]
        paths = {name: getattr(level, name) for name in ("episodes", "parents", "poses", "hops")}
        self.levels[depth] = replace(self._level([], []), **paths)
        self._spaces.pop(depth, None)

    def _grow(self, depth: int, prefixes: Sequence[tuple[int, int, ActionSpace, list[Pose]]]) -> None:
        """From each prefix's episode, its parent and the action space there, and the poses on the way."""
        spaces = [
            before.after(self._seen(self.graphs[episode], way[-1])) for episode, _, before, way in prefixes
        ]
        if depth == len(self.levels):
            self.levels.append(self._level([], []))
        old, new = vars(self.levels[depth]), vars(self._level(prefixes, spaces))
        self._spaces[depth].update(enumerate(spaces, len(old["parents"])))
        self.levels[depth] = Level(**{name: _joined(old[name], new[name]) for name in old})

    def _level(
        self, prefixes: Sequence[tuple[int, int, ActionSpace, list[Pose]]], spaces: list[ActionSpace]
    ) -> Level:
        table = np.array(
            [(episode, parent, *way[-1]) for episode, parent, _, way in prefixes], np.int32
        ).reshape(-1, 4)
        count, choices = len(table), np.array([len(space.options) + 1 for space in spaces], np.int32)
        lengths = np.array([len(way) for *_, way in prefixes], int)
        hops = np.full((count, lengths.max(initial=0)), UNKNOWN, np.int32)
        hops[np.arange(hops.shape[1]) < lengths[:, None]] = [
            pose.viewpoint for *_, way in prefixes for pose in way
        ]
        return Level(
            episodes=table[:, 0],
            parents=table[:, 1],
            poses=table[:, 2:],
            hops=hops,
            choices=choices,
            children=np.full((count, choices.max(initial=0)), UNKNOWN, np.int32),
            endings=np.full((count, self._metrics), np.nan),
            targets=np.array(
                [self._target(own[0], space) for own, space in zip(prefixes, spaces, strict=True)], np.int32
            ),
            rows=np.full((count, self.members), UNKNOWN, np.int32),
            scores=np.empty((0, choices.max(initial=0)), np.float32),
            object_scores=np.empty((0, 0), np.float32),
            tickets=np.empty(0, np.int64),
        )

    def _target(self, episode: int, space: ActionSpace) -> int:
        objects, target = space.seen.parts.get(OBJECTS), self.episodes[episode].target
        return objects.ids.index(target) if objects and target in objects.ids else UNKNOWN


def _joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The narrower of two tables is padded."""
    if old.ndim == 1 or old.shape[1] == new.shape[1]:
        return np.concatenate([old, new])
    shape = len(old) + len(new), max(old.shape[1], new.shape[1])
    table = np.full(shape, -np.inf if old.dtype.kind == "f" else UNKNOWN, old.dtype)
    table[: len(old), : old.shape[1]], table[len(old) :, : new.shape[1]] = old, new
    return table
