"""New paths through a split's buildings, with a speaker's instructions: back-translation."""

from pathlib import Path

import numpy as np
import torch

from vlnse.base.errors import InputError
from vlnse.base.files import check_output, write_json
from vlnse.base.terminal import progress
from vlnse.speaker.speaker import Speaker
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.graph import Graph
from vlnse.world.json_stream import json_entries
from vlnse.world.splits import Split

LABEL = "machine_written"
_BATCH = 128


def augment(
    speaker: Speaker,
    split: Split,
    features: ViewFeatures,
    out: Path,
    count: int | None,
    seed: int,
    temperature: float,
) -> int:
    """Write up to `count` paths, or all that there are, in R2R's format. Returns how many."""
    check_output(
        out, "a file of machine-written paths", lambda path: all(LABEL in each for each in json_entries(path))
    )
    split.require_goals()
    check_features(speaker.features, features, split)
    paths, entries = new_paths(split, count, seed), []
    torch.manual_seed(seed)
    with progress("Writing instructions", len(paths)) as advance:
        for first in range(0, len(paths), _BATCH):
            batch = paths[first : first + _BATCH]
            for (_, each), text in zip(
                batch, speaker.describe(batch, features, None, temperature), strict=True
            ):
                own = {"path_id": each.path_id, "scan": each.scan, "path": each.path, "heading": each.heading}
                entries += [own | {"instructions": [text], LABEL: True}] if text else []
            advance(len(batch))
    if not entries:
        raise InputError("The speaker wrote nothing for any path. Train it for longer.")
    write_json(out, entries, indent=None)
    return len(entries)


def new_paths(split: Split, count: int | None, seed: int) -> list[tuple[Graph, Episode]]:
    """Shortest paths that are as long as the split's own, and join two viewpoints that none of those does."""
    graphs, random = split.graphs, np.random.default_rng(seed)
    known = {
        (e.scan, graphs[e.scan].index[e.path[0]], graphs[e.scan].index[e.path[-1]]) for e in split.episodes
    }
    moves = [len(each.path) - 1 for each in split.episodes]
    fewest, most = np.percentile(moves, [1, 99], method="nearest")  # a few odd paths should not widen it
    nearest = min(graphs[scan].distances[start, goal] for scan, start, goal in known)
    ends = [
        (scan, start, goal)
        for scan in split.scans
        for start, goal in np.argwhere(
            (graphs[scan].hops <= most) & (graphs[scan].distances >= nearest)
        ).tolist()
        if start != goal and (scan, start, goal) not in known
    ]
    paths: list[tuple[Graph, Episode]] = []
    for scan, start, goal in (ends[place] for place in random.permutation(len(ends))):
        if len(paths) == count:
            break
        path, name = graphs[scan].shortest_path(start, goal) or [], f"new{len(paths)}"
        if fewest <= len(path) - 1 <= most:
            viewpoints = tuple(graphs[scan].viewpoints[each] for each in path)
            paths.append(
                (graphs[scan], Episode(name, name, scan, viewpoints, random.uniform(0, 2 * np.pi), ""))
            )
    if not paths:
        raise InputError(f"{split.name} already has every path of its length in its buildings.")
    return paths
