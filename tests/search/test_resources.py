"""Interruptions, several processes, and the memory budget."""

import json
import mmap
import re
import shutil
import sys
from copy import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.commands import run
from tests.members import make_member
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.ensemble.batches import KINDS
from vlnse.members.snapshot import save_snapshot
from vlnse.search import budget
from vlnse.search.budget import GB, Demand, divide
from vlnse.search.chunk import Chunk
from vlnse.search.parking import ParkedWeights
from vlnse.search.results import read_table
from vlnse.search.run import search
from vlnse.search.strategy import Settings
from vlnse.world.splits import load_split


@pytest.fixture
def attempt(houses, split, seeded, tmp_path, monkeypatch):
    """Searches copies of the candidates in two chunks. `interrupt` stops it in the last chunk of size 2."""
    monkeypatch.setattr(budget, "_MOST_EPISODES", len(split.episodes) // 2)
    shutil.copytree(seeded, tmp_path / "members")
    step = Chunk.step

    def attempt(interrupt=False, folder="members", episodes=split, **settings):
        chunks = []

        def interrupted(chunk, depth, member, nodes):
            if chunk not in chunks:
                chunks.append(chunk)
            if interrupt and len(chunks) == 4 and depth == 3:
                raise KeyboardInterrupt
            return step(chunk, depth, member, nodes)

        monkeypatch.setattr(Chunk, "step", interrupted)
        chosen = Settings(size=3, **settings)
        return search([tmp_path / folder], episodes, houses.features, tmp_path / "best.json", chosen, Group())

    return attempt


def test_an_interrupted_search_resumes_to_the_same_result(attempt, tmp_path):
    whole = attempt()
    before = (tmp_path / "best.json").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        attempt(interrupt=True)
    assert (tmp_path / "best.json").read_bytes() == before
    for states in tmp_path.rglob("*.states"):
        with states.open("ab") as file:
            file.write(b"half a record")
    (tmp_path / "members").rename(tmp_path / "moved")  # saved work goes by content, not by path

    resumed = attempt(folder="moved")
    assert resumed.table.ensembles == whole.table.ensembles
    assert (
        0
        < resumed.provenance.work.resumed_steps
        < resumed.provenance.work.steps
        == whole.provenance.work.steps
    )
    assert not list(tmp_path.glob("*.work"))


@pytest.mark.parametrize(
    "pattern", ["*.states", "tree.safetensors", "0.safetensors", "seal.json", "?" * 24 + ".safetensors"]
)
def test_saved_work_that_was_damaged_is_done_again(attempt, tmp_path, pattern):
    whole = attempt()
    with pytest.raises(KeyboardInterrupt):
        attempt(interrupt=True)
    files = list((tmp_path / "best.json.work").rglob(pattern))
    assert files
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"?"))
    assert attempt().table.ensembles == whole.table.ensembles


@pytest.mark.parametrize("change", ["member", "features", "episodes", "vote"])
def test_saved_work_is_not_used_for_other_inputs(attempt, split, features, tmp_path, change, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        attempt(interrupt=True)
    if change == "member":
        save_snapshot(
            tmp_path / "members" / "m0.safetensors", make_member(width=features.width, seed=9, max_moves=5)
        )
    if change == "features":
        other = copy(features)
        other.digest = "other values"
        monkeypatch.setattr("vlnse.search.run.features_for", lambda *_, **__: other)
    episodes = split.subset([replace(split.episodes[0], heading=1.0), *split.episodes[1:]])
    changes = {"episodes": {"episodes": episodes}, "vote": {"vote": "mean-probability"}}
    assert attempt(**changes.get(change, {})).provenance.work.resumed_steps == 0


def test_two_processes_find_what_one_does(houses, seeded, tmp_path):
    split = load_split(houses.data, "val_unseen")
    alone = search([seeded], split, houses.features, tmp_path / "alone.json", Settings(size=3), Group())
    arguments = ["--data", houses.data, "--features", houses.features, "--split", "val_unseen", "--size", 3]
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "--", "vlnse"]
    printed = run(
        "torchrun", *launch, "search", seeded, *arguments, "--out", tmp_path / "two.json", "--json"
    ).stdout
    assert json.loads(printed)["selection"] == alone.provenance.selection.model_dump()
    assert read_table(tmp_path / "two.search.json").ensembles == alone.table.ensembles
    assert not list(tmp_path.glob("*.work"))


def full_size(count):
    spec = SimpleNamespace(max_moves=15, max_tokens=80, kind=KINDS["candidates"])
    return [
        SimpleNamespace(weight_bytes=0.55 * GB, token_bytes=9 * 768 * 4, parked=place >= 3, spec=spec)
        for place in range(count)
    ]


@pytest.mark.parametrize("candidates", [20, 200])
@pytest.mark.parametrize("episodes", [1, 2349, 45_000])
def test_chunks_fit_the_budget_whatever_the_candidates_and_split(candidates, episodes):
    lengths, backends = [5 + place * 7 % 76 for place in range(episodes)], full_size(candidates)
    demand = Demand(3 * candidates, 7 * candidates, 4)
    plans = [divide(8 * GB, backends, lengths, 14, 30_000_000, demand, Group(rank, 2)) for rank in range(2)]
    chunks = [chunk for each in plans for chunk in each.chunks]
    assert sorted(place for chunk in chunks for place in chunk) == list(range(episodes))
    tokens = max(len(chunk) * max(lengths[place] for place in chunk) for chunk in chunks)
    assert tokens * candidates * backends[0].token_bytes + 4 * backends[0].weight_bytes < 7 * GB


def test_too_small_a_budget_is_refused_with_one_that_works():
    arguments = (full_size(200), [80], 14, 30_000_000, Demand(600, 1400, 4), Group())
    with pytest.raises(InputError, match="too little") as refused:
        divide(2 * GB, *arguments)
    enough = float(re.search(r"Give it ([\d.]+) ", str(refused.value))[1])
    assert divide(enough * GB, *arguments).chunks == [[0]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_parked_weights_leave_memory(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    layer, rows = torch.nn.Linear(4096, 4096), torch.ones(2, 4096)
    expected, loaded = layer(rows).detach(), resident()
    parked = ParkedWeights(layer, tmp_path)
    for _ in range(2):
        with parked.in_use(torch.device("cpu")):
            assert torch.allclose(layer(rows), expected, atol=1e-4)
        assert resident() < loaded - 0.75 * layer.weight.nbytes
    assert not list(tmp_path.iterdir())
