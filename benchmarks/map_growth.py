"""A full-size DUET's step and memory, as its map grows past ten times R2R's usual 11 nodes."""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.members import WORDS, make_full_size
from benchmarks.rows import show
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.scripts import random_walk
from vlnse_export.bundling import export_members


def main(bundle: Path | None = None, steps: int = 80, repeats: int = 5) -> None:
    """In process. Each step shows three new places, and the way back. By default it has one seeded member."""
    with tempfile.TemporaryDirectory() as scratch:
        if bundle is None:
            export_members([make_full_size("duet")], "sum", bundle := Path(scratch, "bundle"), {})
        ensemble = load_bundle(bundle).ensemble
    [state] = ensemble.start([ensemble.tokenize(WORDS, truncate=True)])
    for seen in random_walk(np.random.default_rng(0), ensemble.spec.features.width, [4] * steps, True):
        seconds, is_timed = [], state.steps + 1 in (3, 7, 18, 36, steps)
        for _ in range(repeats if is_timed else 1):
            began = time.perf_counter()
            [outcome] = ensemble.step([state], [seen])
            seconds.append(time.perf_counter() - began)
        state = outcome.state
        if is_timed:
            megabytes = sum(ensemble.footprint(state)) / 1e6
            show({"nodes": state.space.nodes - 1, "step_ms": 1e3 * median(seconds), "episode_mb": megabytes})
