"""The search's time beside plain evaluation of the same ensembles, and its memory with full-size candidates.

python -m benchmarks search speed RUN... --data DIR --features FILE --split val_unseen
python -m benchmarks search memory --data DIR --features FILE --split val_unseen
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks.members import make_member
from vlnse.base.files import read_json, write_json
from vlnse.base.terminal import new_app
from vlnse.cli.options import Data, Features, SplitName
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.snapshot import save_snapshot
from vlnse.runtimes.choice import torch_ensemble
from vlnse.search.results import Table, Work, provenance_of, read_table, table_path
from vlnse.world.features import ViewFeatures, open_features
from vlnse.world.layout import find_split
from vlnse.world.splits import Split, load_split
from vlnse.world.text import tokenizer_from_texts

app = new_app(__doc__)


class Searched(NamedTuple):
    seconds: float  # of the whole command, start-up included
    peak_gb: float
    work: Work
    table: Table


def run_search(label: str, out: Path, arguments: Sequence[object]) -> Searched:
    started = time.perf_counter()
    command = [sys.executable, "-m", "vlnse", "search", *map(str, arguments), "--out", str(out)]
    command += ["--rule", "paper"]  # whose contenders all have files, for the plain side to load
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The search failed.")
    found = provenance_of(read_ensemble_file(out), out)
    assert found is not None
    result = Searched(
        time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, found.work, read_table(table_path(out))
    )
    print(
        f"{label}: {found.work.ensembles:,} ensembles, {result.seconds:.1f} s, {found.work.encodes:,} "
        f"member-encodes, {found.work.steps:,} member-steps, peak {result.peak_gb:.2f} GB",
        flush=True,
    )
    return result


def compare_with_plain(
    beam: Searched, folder: Path, episodes: Split, views: ViewFeatures, sample: int
) -> None:
    entries = [each.entry.resolved(folder.resolve()) for each in beam.table.candidates if each.entry]
    seconds = encodes = steps = 0.0
    for size in range(1, len(beam.table.by_size) + 1):
        tried = [each for each in beam.table.ensembles if len(each.members) == size]
        times, counts = [], []
        for each in random.Random(0).sample(tried, min(sample, len(tried))):
            ensemble = torch_ensemble(load_members([entries[place] for place in each.members]))
            started = time.perf_counter()
            evaluation = evaluate(ensemble, episodes, views)
            metrics = evaluation.metrics()
            times.append(time.perf_counter() - started)
            counts.append(size * sum(min(len(walk), ensemble.spec.max_moves) for walk in evaluation.walks))
            gap = max(abs(value - each.metrics[key]) for key, value in metrics.items())
            print(f"  plain {each.members}: {times[-1]:.1f} s; metrics within {gap:.0e} of the search's")
        seconds += len(tried) * fmean(times)
        steps += len(tried) * fmean(counts)
        encodes += len(tried) * size * len(episodes.episodes)
    print(
        f"plain, from {sample} of each size: {seconds:,.0f} s, {encodes:,.0f} member-encodes, "
        f"{steps:,.0f} member-steps\nplain / beam: {seconds / beam.seconds:.1f}x",
        flush=True,
    )


@app.command()
def speed(
    runs: list[Path],
    data: Data,
    features: Features,
    split: SplitName,
    sample: Annotated[int, Option(min=0, help="Ensembles of each size to evaluate plainly.")] = 2,
    exhaustive: bool = True,
) -> None:
    """The plain side is `eval`'s own loop in a warm process, so it pays for no start-up or loading."""
    episodes, views = load_split(data, split), open_features(features)
    arguments = [*runs, "--data", data, "--features", features, "--split", split]
    with tempfile.TemporaryDirectory() as folder:
        beam = run_search("beam", Path(folder, "beam.json"), arguments)
        if sample:
            compare_with_plain(beam, Path(folder), episodes, views, sample)
        if exhaustive:
            every = run_search("exhaustive", Path(folder, "all.json"), [*arguments, "--exhaustive"])
            print(f"exhaustive / beam: {every.seconds / beam.seconds:.2f}x")


def write_full_size(folder: Path, texts: list[str], width: int, max_moves: int) -> None:
    """20 candidates with seeded weights, half of them past-action."""
    tokenizer = tokenizer_from_texts("word-pieces", texts, min_count=1)
    for seed in range(20):
        arch = ("prevalent", "past-action")[seed % 2]
        member = make_member(arch, 768, 9, width, seed, step_layers=4, vocab_size=30522, max_moves=max_moves)
        save_snapshot(folder / f"{seed}.safetensors", replace(member, tokenizer=tokenizer))


@app.command()
def memory(
    data: Data,
    features: Features,
    split: SplitName,
    paths: Annotated[list[int] | None, Option(help="A subset's size; repeatable. Default: 4 and 12.")] = None,
    members: Annotated[Path | None, Option(help="A folder of candidates. Default: 20 seeded ones.")] = None,
    max_moves: Annotated[int, Option(help="Of seeded members, which wander until they reach it.")] = 3,
    budget: Annotated[float, Option(help="The search's --memory.")] = 8.0,
    size: int = 2,
) -> None:
    """Peak resident memory on subsets of a split. It needs about 25 GB of temporary disk."""
    entries = read_json(find_split(data, split)[1])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if members is None:
            members, texts = folder / "members", [text for each in entries for text in each["instructions"]]
            # In another process, because a child's peak starts from its parent's.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(
                    write_full_size, members, texts, open_features(features).width, max_moves
                ).result()
        print(f"weights: {sum(each.stat().st_size for each in members.iterdir()) / 1e9:.1f} GB")
        arguments = [members, "--data", data, "--features", features, "--memory", budget, "--size", size]
        for count in paths or [4, 12]:
            write_json(folder / "subset.json", subset := random.Random(0).sample(entries, count))
            label = f"{sum(len(each['instructions']) for each in subset)} episodes"
            run_search(label, folder / "best.json", [*arguments, "--split", folder / "subset.json"])
