"""`vlnse search` as users run it, and what it refuses."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from tests.commands import command_line, run, run_json
from tests.core.authors import give_calibration
from tests.members import make_member
from tests.search.support import plain_evaluation, save_members
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.locks import locked
from vlnse.data.r4r import build_r4r
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.search import run as search_run
from vlnse.search.chunk import Chunk
from vlnse.search.run import search
from vlnse.search.sources import find_contenders
from vlnse.search.strategy import Settings, demand_of
from vlnse.world.splits import load_split


def test_eval_repeats_the_figure_from_a_moved_folder_until_a_member_changes(houses, seeded, tmp_path):
    shutil.copytree(seeded, tmp_path / "before" / "my [run]")
    inputs = ["--data", houses.data, "--features", houses.features, "--split"]
    options = ["--size", 2, "--holdout", "--vote", "mean-probability", "--out", "found/best.json"]
    printed = run(
        "vlnse", "search", "my [run]", *inputs, "val_unseen", *options, cwd=tmp_path / "before"
    ).stdout
    assert "95% interval" in printed and "not held out: it is not known" in printed

    best = (tmp_path / "before").rename(tmp_path / "after") / "found" / "best.json"
    file = read_ensemble_file(best)
    assert file.vote == "mean-probability"
    metrics = run_json("vlnse", "eval", "--ensemble", best, *inputs, "val_unseen:a")
    assert {key: metrics[key] for key in file.metrics} == file.metrics

    save_members(tmp_path / "after" / "my [run]", [make_member(seed=99)] * 4)
    with pytest.raises(InputError, match="has changed since"):
        load_members(file.members)


def test_searching_again_keeps_the_calibration(houses, seeded, tmp_path):
    split, best = load_split(houses.data, "val_unseen:a"), tmp_path / "best.json"
    search([seeded], split, houses.features, best, Settings(size=1), Group())
    give_calibration(best)
    search([seeded], split, houses.features, best, Settings(size=1), Group())
    assert read_ensemble_file(best).valid_calibration()


def test_r4r_is_searched_with_longer_limits(houses, features, tmp_path):
    build_r4r(houses.data, ["val_unseen"], tmp_path, False)
    whole = load_split(houses.data, str(tmp_path / "R4R_val_unseen.json"))
    split = whole.subset(whole.episodes[:: len(whole.episodes) // 12])
    members = [
        make_member(arch, width=features.width, max_tokens=160, max_moves=30)
        for arch in ("past-action", "oscar")
    ]
    findings = search(
        save_members(tmp_path, members), split, houses.features, tmp_path / "best.json", Settings(), Group()
    )
    assert findings.table.ensembles[-1].metrics == pytest.approx(
        plain_evaluation(members, split, features)[0]
    )
    assert findings.provenance.selection.truncated == 0


def test_candidates_come_from_folders_files_and_ensemble_files(seeded, tmp_path):
    checkpoints = tmp_path / "snap" / "state_dict"
    checkpoints.mkdir(parents=True)
    for number in (10, 9):
        torch.save({"iteration": number}, checkpoints / f"Iter_{number}")
    shutil.copy(checkpoints / "Iter_9", checkpoints / "best_val_unseen")
    (checkpoints / "README").write_text("Notes on this run")
    member = seeded / "m0.safetensors"
    (tmp_path / "some.json").write_text(json.dumps({"members": [{"path": str(member), "max_moves": 9}]}))

    found = find_contenders([tmp_path / "snap", member, tmp_path / "some.json", member])
    paths = [checkpoints / "Iter_9", checkpoints / "Iter_10", member, member]
    assert [(each.path, each.max_moves) for each in found] == list(
        zip(map(str, paths), [None, None, None, 9], strict=True)
    )


@pytest.fixture
def refused(houses, split, tmp_path):
    def refused(sources, out="best.json", split=split):
        before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(InputError) as error:
            search(sources, split, houses.features, tmp_path / out, Settings(), Group())
        assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
        return str(error.value)

    return refused


def test_bad_input_is_refused_and_nothing_is_lost(refused, seeded, split, features, tmp_path):
    assert "holds no snapshots" in refused([tmp_path])
    (tmp_path / "run.json").write_text("{}")
    assert "no snapshots yet" in refused([tmp_path])
    assert "no goals" in refused([seeded], split=replace(split, has_goals=False))
    assert "is a folder" in refused([seeded], out=".")
    assert "not the result of a search" in refused([seeded], out="run.json")
    (tmp_path / "mine.json").write_text(json.dumps({"members": [str(seeded / "m0.safetensors")]}))
    assert "also an input" in refused([tmp_path / "mine.json"], out="mine.json")
    (tmp_path / "best.search.json").write_text('{"mine": 1}')
    assert "not a search's table" in refused([seeded])
    (tmp_path / "best.search.json").rename(tmp_path / "best.size-2.json")
    assert "not from an earlier search" in refused([seeded])
    (tmp_path / "best.size-2.json").unlink()
    narrow = save_members(tmp_path, [make_member(width=features.width + 1)])
    assert "disagree on their view features" in refused([seeded, *narrow])
    assert "but the members need" in refused(narrow)
    with pytest.raises(InputError, match="more than 250,000"):
        demand_of(60, Settings(exhaustive=True))
    with pytest.raises(InputError, match="allow only 2"):
        demand_of(2, Settings(min_size=3))


def test_a_member_whose_scores_overflow_is_named(houses, split, features, tmp_path):
    members = [make_member(width=features.width, seed=seed) for seed in range(2)]
    for layer in (members[1].policy.layers[0].attention.query, members[1].policy.layers[0].attention.key):
        layer.weight.data *= 1e30
    with pytest.raises(InputError, match="m1 gave scores that are not finite"):
        search(
            save_members(tmp_path, members),
            split,
            houses.features,
            tmp_path / "best.json",
            Settings(),
            Group(),
        )


def test_a_member_that_is_overwritten_during_the_search_is_not_chosen(
    houses, split, features, tmp_path, monkeypatch
):
    paths, start = save_members(tmp_path, [make_member(width=features.width, max_moves=2)]), Chunk._start

    def overwrite(chunk, member):
        save_members(tmp_path, [make_member(width=features.width, seed=1)])
        return start(chunk, member)

    monkeypatch.setattr(Chunk, "_start", overwrite)
    with pytest.raises(InputError, match="changed during the search"):
        search(paths, split, houses.features, tmp_path / "best.json", Settings(), Group())
    assert not (tmp_path / "best.json").exists()


def test_a_second_search_keeps_out_of_a_running_ones_work(houses, seeded, split, tmp_path, monkeypatch):
    arguments = [seeded], split, houses.features, tmp_path / "best.json", Settings(size=1), Group()
    gather_findings, refusals = search_run.gather_findings, []

    def start_another(*found):
        with pytest.raises(InputError, match="Another process") as refusal:
            search(*arguments)
        refusals.append(refusal)
        return gather_findings(*found)

    monkeypatch.setattr(search_run, "gather_findings", start_another)
    search(*arguments)
    assert len(refusals) == 1
    assert not list(tmp_path.glob("*.work"))


def test_the_processes_of_torchrun_keep_out_too(houses, seeded, tmp_path):
    launcher = "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1", "-m", "--", "vlnse"
    inputs = "--data", houses.data, "--features", houses.features, "--split", "val_unseen"
    line = command_line("torchrun", *launcher, "search", seeded, *inputs, "--out", tmp_path / "best.json")
    with locked(tmp_path / "best.json.work"):
        result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode != 0 and "error: Another process is working on" in result.stderr
    assert not list(tmp_path.iterdir())
