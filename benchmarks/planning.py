"""The time of one plan, in process, from an instruction's text to its destinations."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.rows import show
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.planning import open_planner
from vlnse.planning.planner import Request
from vlnse.planning.routes import Building
from vlnse.world.features import features_for
from vlnse.world.simulator import start_pose
from vlnse.world.splits import load_split


def main(bundle: Path, data: Path, features: Path, split: str, plans: int = 200) -> None:
    """One plan at a time, as for one robot, with the bundle's speaker if it has one, and without."""
    planner, loaded = open_planner(load_bundle(bundle, "cpu")), load_split(data, split)
    views = features_for(planner.ensemble.spec.features, features, loaded)
    episodes = loaded.episodes[:: max(1, len(loaded.episodes) // plans)][:plans]
    for graph in loaded.graphs.values():
        graph.shortest_path(0, 1), graph.distances
    for own in [planner, replace(planner, speaker=None)] if planner.speaker else [planner]:
        seconds, routes, processor = [], 0, time.process_time()
        for episode in episodes:
            graph, began = loaded.graphs[episode.scan], time.perf_counter()
            instruction = own.ensemble.tokenize(episode.instruction, truncate=True)
            request = Request(instruction, Building(graph, views), start_pose(graph, episode))
            [ends] = own.try_routes([request])
            own.destinations(request, ends)
            seconds.append(time.perf_counter() - began)
            routes += len(ends.routes)
        median, p99, longest = 1000 * np.percentile(seconds, [50, 99, 100])
        show(
            {
                "members": " ".join(member.arch for member in own.ensemble.spec.members),
                "speaker": own.speaker is not None,
                "plans": len(episodes),
                "routes_a_plan": routes / len(episodes),
                "median_ms": median,
                "p99_ms": p99,
                "longest_ms": longest,
                "cpu_ms_a_plan": 1000 * (time.process_time() - processor) / len(episodes),
            }
        )
