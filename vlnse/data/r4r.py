"""Room-for-Room (Jain et al. 2019): pairs of R2R paths, joined end to start."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

from vlnse.base.errors import InputError
from vlnse.base.files import check_output, read_json, write_json
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.json_stream import json_entries
from vlnse.world.layout import annotation_files
from vlnse.world.splits import Split, load_split

JOIN_RADIUS = 3.0  # metres along the graph, from the first path's end to the second's start
_STANDARD_SPLITS = ("train", "val_seen", "val_unseen")


class Built(NamedTuple):
    file: str
    paths: int
    instructions: int


def build_r4r(data: Path, splits: Sequence[str], out: Path, overwrite: bool) -> dict[str, Built]:
    """Write R4R_<split>.json for each of `splits`, or for the standard ones that `data` has."""
    present = annotation_files(data)
    standard = [name for name in _STANDARD_SPLITS if name in present or f"{name}_enc" in present]
    built = {}
    for source in splits or standard or _STANDARD_SPLITS:
        split = load_split(data, source)
        entries = join_paths(split)
        file = out / f"R4R_{split.name.replace(':', '_')}.json"
        check_output(file, "an R4R file", _is_r4r)
        if file.exists() and file.stat().st_size and not overwrite and read_json(file) != entries:
            raise InputError(f"{file} exists, with other content. Give --out, or --overwrite to replace it.")
        write_json(file, entries, indent=None)
        built[file.stem] = Built(str(file), len(entries), sum(len(e["instructions"]) for e in entries))
    return built


def _is_r4r(file: Path) -> bool:
    return all(isinstance(entry, dict) and "first_path_id" in entry for entry in json_entries(file))


def join_paths(split: Split) -> list[dict[str, Any]]:
    """R4R's annotation entries, numbered as its makers number them: by building, then by pair."""
    if not split.has_goals:
        raise InputError(f"Split {split.name} has no goals, so its paths cannot be joined. Choose another.")
    buildings: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in split.episodes:
        if not episode.instruction:
            raise InputError(f"Episode {episode.id} has only token ids. Build R4R from a file with the text.")
        buildings[episode.scan][episode.path_id].append(episode)

    entries: list[dict[str, Any]] = []
    for scan, paths in buildings.items():
        graph = split.graphs[scan]
        for first, second in product(paths.values(), repeat=2):
            end, start = graph.index[first[0].path[-1]], graph.index[second[0].path[0]]
            if graph.distances.item(end, start) <= JOIN_RADIUS and (link := graph.shortest_path(end, start)):
                entries.append(_entry(len(entries), graph, first, link, second))
    if not entries:
        raise InputError(f"No path of {split.name} ends within {JOIN_RADIUS:g} m of the start of another.")
    return entries


def _entry(
    path_id: int, graph: Graph, first: list[Episode], link: list[int], second: list[Episode]
) -> dict[str, Any]:
    path = [*first[0].path[:-1], *(graph.viewpoints[viewpoint] for viewpoint in link), *second[0].path[1:]]
    return {
        "path_id": path_id,
        "scan": graph.scan,
        "path": path,
        "heading": first[0].heading,
        "distance": round(sum(map(graph.distances.item, pairwise(map(graph.index.__getitem__, path)))), 2),
        "instructions": [f"{a.instruction.rstrip()} {b.instruction}" for a, b in product(first, second)],
        "first_path_id": first[0].path_id,
        "second_path_id": second[0].path_id,
    }
