"""A split: episodes that have been checked against the graphs of their buildings."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.world.annotations import read_episodes
from vlnse.world.boxes import Boxes
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph, graph_file, load_graph
from vlnse.world.layout import find_split, graphs_home, places_file
from vlnse.world.routes import route_of

# R2R's paths in a building grow with its viewpoints up to about this many, and then level off.
# Changing it would move buildings between the halves that saved results name.
_FULL_BUILDING = 60

NO_MIDSTOP = "Success there needs a stop at the midstop, and members stop only once, so they always fail."


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    name: str
    episodes: list[Episode]
    graphs: Mapping[str, Graph]  # by scan
    has_goals: bool  # False for a test split, whose paths hold only the start
    of_site: bool = False  # its file lies in a site's folder

    @cached_property
    def scans(self) -> list[str]:
        return sorted({episode.scan for episode in self.episodes})

    @cached_property
    def has_midstops(self) -> bool:
        return any(episode.midstop for episode in self.episodes)

    @cached_property
    def seeks_objects(self) -> bool:
        """Whether it is REVERIE's, and so has other rules of success."""
        return any(episode.seeks_object for episode in self.episodes)

    @cached_property
    def digest(self) -> str:
        """Of the episodes, in order, and their graphs; not of how or where their files were saved."""
        digest = hashlib.sha256("".join(self.graphs[scan].digest for scan in self.scans).encode())
        later = ("midstop", "seeks_object", "target", "goals")
        content = attrgetter(*(field.name for field in fields(Episode) if field.name not in later))
        for episode in self.episodes:
            # Saved runs hold this digest, so a field that was added later counts only where it is set.
            added = (episode.midstop or "", episode.target or "", *episode.goals)
            digest.update("".join([json.dumps(content(episode)), *added]).encode())
        return digest.hexdigest()

    def subset(self, episodes: Iterable[Episode]) -> "Split":
        chosen = list(episodes)
        return replace(self, episodes=chosen, graphs={e.scan: self.graphs[e.scan] for e in chosen})

    def require_goals(self) -> None:
        if not self.has_goals:
            raise InputError(
                f"Split {self.name} has no goals: its paths hold only their start, so any metric would be "
                "meaningless. Submit its trajectories to the leaderboard, and use a split such as val_unseen."
            )

    def require_plannable(self) -> None:
        if self.seeks_objects:
            raise InputError(f"Split {self.name} is REVERIE's, and a plan names no object. Omit --plan.")

    def require_winnable(self) -> None:
        """For work that compares members by their success, which must be possible."""
        self.require_goals()
        if self.has_midstops:
            raise InputError(f"Split {self.name} is R2R-Back. {NO_MIDSTOP} Choose another split.")


def load_split(
    data: Path,
    split: str,
    language: str | None = None,
    fill_paths: bool = False,
    keep_blank: bool = False,
    objects: object = None,
) -> Split:
    """Load a split by name or path; a suffix ":a" or ":b" takes one of its `halves`.

    `fill_paths` is for augmented data, which is trained on and never scored: gaps in its paths are
    filled in, its ids may repeat, and episodes without an instruction are left out. `keep_blank` is for
    scoring, which never reads the instructions. With any `objects`, a name that R2R and REVERIE share means
    REVERIE's split.
    """
    if split.endswith((":a", ":b")):
        whole = load_split(data, split[:-2], language, fill_paths, keep_blank, objects)
        return halves(whole)[split.endswith(":b")]
    name, file = find_split(data, split, bool(objects))
    home, boxes = graphs_home(data), cache(partial(Boxes, file, data))
    graphs: dict[str, Graph] = {}
    episodes: list[Episode] = []
    blank = without_goal = 0
    for episode in read_episodes(file, language):
        if not episode.instruction and not episode.token_ids and not keep_blank:
            if not fill_paths:
                raise InputError(
                    f"{file}: episode {episode.id} has a blank instruction, which no agent can follow. "
                    "Write one. Removing it would renumber the later instructions of its path."
                )
            blank += 1
            continue
        if episode.scan not in graphs:
            # A split from another data folder, such as a site's, brings its own graphs.
            elsewhere = (
                graph_file(file.parent, episode.scan).exists() > graph_file(home, episode.scan).exists()
            )
            graphs[episode.scan] = load_graph(file.parent if elsewhere else home, episode.scan)
        without_goal += len(episode.path) == 1 and episode.target is None
        if episode.seeks_object and (episode.target or len(episode.path) > 1):
            episode = _with_goals(episode, graphs[episode.scan], boxes, file)
        episodes.append(_on_graph(episode, graphs[episode.scan], fill_paths, file))

    if not episodes:
        raise InputError(f"{file} has no episodes with an instruction. Check that it is an annotation file.")
    if blank:
        note(f"{file}: left out {blank:,} episodes that have no instruction.")
    if not fill_paths:
        _check_scorable(episodes, without_goal, file)
    return Split(name, episodes, graphs, without_goal < len(episodes), places_file(file.parent).exists())


def halves(split: Split) -> tuple[Split, Split]:
    """Two parts with no building in common, or with no route in common if there is only one building.

    Only the graphs decide, so that R2R and R4R files over the same buildings are divided alike.
    """
    sizes = {scan: len(split.graphs[scan].viewpoints) for scan in split.scans}
    totals = {"a": 0, "b": 0}
    side = {}
    for scan in sorted(split.scans, key=lambda scan: -sizes[scan]):
        side[scan] = min(totals, key=totals.__getitem__)
        totals[side[scan]] += min(sizes[scan], _FULL_BUILDING)

    def half_of(episode: Episode) -> str:
        return side[episode.scan] if len(side) > 1 else "ab"[int(route_of(episode), 16) % 2]

    a, b = (
        replace(split.subset(e for e in split.episodes if half_of(e) == half), name=f"{split.name}:{half}")
        for half in "ab"
    )
    if not (a.episodes and b.episodes):
        raise InputError(
            f"Split {split.name} has one building and too few routes to halve. Use a larger split."
        )
    return a, b


def _with_goals(episode: Episode, graph: Graph, boxes: Callable[[], Boxes], file: Path) -> Episode:
    if episode.target is None:
        raise InputError(
            f"{file}: episode {episode.id} has no objId, so nothing says which object it asks for."
        )
    seeing = episode.goals or boxes().viewpoints_seeing(episode.scan, episode.target)
    if not (goals := tuple(sorted(each for each in seeing if each in graph.index))):
        raise InputError(
            f"{file}: episode {episode.id} asks for object {episode.target}, which no viewpoint of "
            f"{episode.scan} sees. Check that the boxes are whole, and of the annotations' version."
        )
    return replace(episode, goals=goals)


def _on_graph(episode: Episode, graph: Graph, fill: bool, file: Path) -> Episode:
    """The episode, with a path that can be walked edge by edge."""
    try:
        path = [graph.index[viewpoint] for viewpoint in episode.path]
    except KeyError as error:
        raise InputError(
            f"{file}: episode {episode.id} passes viewpoint {error.args[0]}, which the graph of "
            f"{graph.scan} does not include. Check that the annotations and connectivity/ belong together."
        ) from None
    if all(map(graph.joined.item, pairwise(path))):
        return episode

    walk = path[:1]
    for here, there in pairwise(viewpoint for viewpoint, _ in groupby(path)):
        leg = [here, there] if graph.joined[here, there] else graph.shortest_path(here, there)
        if leg is None or (len(leg) > 2 and not fill):
            remedy = (
                "and no other way joins them, so it cannot be filled in. Remove it, or correct the graph"
                if leg is None
                else "so it skips viewpoints. List them all; only augmented training data is filled in"
            )
            raise InputError(
                f"{file}: the path of episode {episode.id} goes from {graph.viewpoints[here]} to "
                f"{graph.viewpoints[there]} with no edge between them, {remedy}."
            )
        walk += leg[1:]
    # Sub-instructions point at places on the path as it was written.
    filled = tuple(graph.viewpoints[viewpoint] for viewpoint in walk)
    return replace(episode, path=filled, sub_instructions=None, chunk_views=None)


def _check_scorable(episodes: list[Episode], without_goal: int, file: Path) -> None:
    repeated, count = Counter(episode.id for episode in episodes).most_common(1)[0]
    if count > 1:
        raise InputError(f"{file} has {count} episodes with the id {repeated}. Give each path its own id.")
    if len({episode.seeks_object for episode in episodes}) > 1:
        raise InputError(f"{file} mixes REVERIE's episodes with others, whose rules differ. Keep them apart.")
    if 0 < without_goal < len(episodes):
        example = next(episode.id for episode in episodes if len(episode.path) == 1)
        raise InputError(
            f"{file} mixes episodes that have a goal with {without_goal:,} whose path is only a start, such "
            f"as {example}. Those cannot be scored; put them in a file of their own."
        )
