"""Every path prefix that some ensemble has walked, with the members' scores at its end.

A level holds the N prefixes of one length. W is the most choices at any viewpoint, STOP included.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vlnse.base.arrays import Doubles, Floats
from vlnse.evaluation.local import choose
from vlnse.search.storage import load_arrays, save_arrays
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.metrics import Scores, score_walk
from vlnse.world.simulator import Pose, move, start_pose

Places: TypeAlias = NDArray[np.signedinteger[Any]]  # 32 bits wide where there are many

UNKNOWN, STOP = -1, -2


@dataclass
class Level:
    episodes: Places  # (N,)
    parents: Places  # (N,), in the level before
    poses: Places  # (N, 2)
    choices: Places  # (N,): the candidates there, and STOP
    children: Places  # (N, W): where each choice leads in the next level, or STOP, or UNKNOWN
    endings: Doubles  # (N, 8): the Scores of a walk that ends here, or NaN
    rows: Places  # (N, M): each member's row in the two arrays below, or UNKNOWN
    scores: Floats  # (rows, W), with -inf in the padding
    slots: Places  # (rows,): the member's state after that step


def choices_at_most(graphs: Mapping[str, Graph]) -> int:
    return 1 + max(int(graph.joined.sum(1).max()) for graph in graphs.values())


class PrefixTree:
    def __init__(self, episodes: Sequence[Episode], graphs: Mapping[str, Graph], members: int, file: Path):
        """It goes on from `file` if that exists."""
        self.episodes, self.members, self.file = episodes, members, file
        self.graphs = [graphs[episode.scan] for episode in episodes]
        self.width = choices_at_most(graphs)
        self.levels: list[Level] = []
        if file.exists():
            saved = load_arrays(file)
            self.levels = [Level(**saved[str(depth)]) for depth in range(len(saved))]
        else:
            poses = map(start_pose, self.graphs, episodes)
            self._grow(0, [(place, place, *pose) for place, pose in enumerate(poses)])

    def save(self) -> None:
        save_arrays(self.file, {str(depth): vars(level) for depth, level in enumerate(self.levels)})

    def slots_before(self, depth: int, nodes: Places, member: int) -> Places:
        """The states in which a member arrives at these prefixes."""
        parents = self.levels[depth].parents[nodes]
        if depth == 0:
            return parents
        before = self.levels[depth - 1]
        slots: Places = before.slots[before.rows[parents, member]]
        return slots

    def record(self, depth: int, steps: Sequence[tuple[int, Places, Floats, Places]]) -> None:
        """Keep each (member, nodes, scores, slots)."""
        level = self.levels[depth]
        count = len(level.slots)
        for member, nodes, _, _ in steps:
            level.rows[nodes, member] = count + np.arange(len(nodes))
            count += len(nodes)
        level.scores = np.concatenate([level.scores, *(step[2] for step in steps)])
        level.slots = np.concatenate([level.slots, *(step[3] for step in steps)])

    def branch(self, depth: int, nodes: Places, votes: Floats) -> None:
        """Find where each of these (n, W) votes leads. No two make the same choice at one prefix."""
        level = self.levels[depth]
        first = len(self.levels[depth + 1].parents) if depth + 1 < len(self.levels) else 0
        added: list[tuple[int, ...]] = []
        children = []
        columns = (nodes, level.episodes[nodes], level.poses[nodes], level.choices[nodes])
        for scores, node, episode, place, choices in zip(
            votes, *(each.tolist() for each in columns), strict=True
        ):
            graph, pose = self.graphs[episode], Pose(*place)
            candidate = choose(scores[:choices], graph, [pose])
            children.append(STOP if candidate is None else first + len(added))
            if candidate is not None:
                added.append((episode, node, *move(graph, pose, candidate)))
        level.children[nodes, votes.argmax(1)] = children
        self._grow(depth + 1, added)

    def endings(self, depth: int, nodes: Places) -> Doubles:
        """(n, 8): the Scores of walks that end at these distinct prefixes."""
        level = self.levels[depth]
        new = above = nodes[np.isnan(level.endings[nodes, 0])]
        walks = np.empty((len(new), depth + 1), np.int64)
        for place in range(depth, -1, -1):
            walks[:, place], above = self.levels[place].poses[above, 0], self.levels[place].parents[above]
        for node, episode, walk in zip(new.tolist(), above.tolist(), walks.tolist(), strict=True):
            level.endings[node] = score_walk(self.graphs[episode], self.episodes[episode], walk)
        return level.endings[nodes]

    def forget(self, depth: int) -> None:
        """Free all of a level but its paths, once no ensemble will come this way again."""
        level = self.levels[depth]
        self.levels[depth] = replace(self._level([]), parents=level.parents, poses=level.poses)

    def _grow(self, depth: int, prefixes: Sequence[tuple[int, ...]]) -> None:
        new = self._level(prefixes)
        if depth == len(self.levels):
            self.levels.append(new)
        else:
            old = vars(self.levels[depth])
            self.levels[depth] = Level(
                **{name: np.concatenate([old[name], each]) for name, each in vars(new).items()}
            )

    def _level(self, prefixes: Sequence[tuple[int, ...]]) -> Level:
        """From each prefix's (episode, parent, viewpoint, view)."""
        table, count = np.array(prefixes, np.int32).reshape(-1, 4), len(prefixes)
        choices = [len(self.graphs[episode].neighbours[at].views) + 1 for episode, _, at, _ in prefixes]
        return Level(
            episodes=table[:, 0],
            parents=table[:, 1],
            poses=table[:, 2:],
            choices=np.array(choices, np.int32),
            children=np.full((count, self.width), UNKNOWN, np.int32),
            endings=np.full((count, len(Scores._fields)), np.nan),
            rows=np.full((count, self.members), UNKNOWN, np.int32),
            scores=np.empty((0, self.width), np.float32),
            slots=np.empty(0, np.int64),
        )
