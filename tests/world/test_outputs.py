"""Locks, drafts, and the one rule for outputs."""

import errno
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import refusal
from tests.core.authors import write_ensemble
from tests.members import make_member
from tests.world.building import panoramas, save
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output
from vlnse.base.locks import locked
from vlnse.cli.commands import average, eval, features, report, score, search
from vlnse.members.snapshot import save_snapshot
from vlnse.world.features import write_tsv
from vlnse_export.bundling import export_ensemble


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_command_replaces_a_file_of_another_kind(data, tmp_path):
    save_snapshot(tmp_path / "member.safetensors", make_member(width=8))
    write_tsv(views := tmp_path / "views.tsv", panoramas())
    ensemble = write_ensemble(tmp_path, "member.safetensors")
    walks = save(tmp_path / "walks.json", [{"instr_id": "1_0", "trajectory": [["a"]], "details": 1}])
    save(tmp_path / "bundle/manifest.json", {"id": "1", "files": {}})
    (tmp_path / "notes.html").write_text("<!doctype html>Mine")
    inputs = {"data": data, "split_name": "val"}
    commands = [
        lambda out: eval.command(**inputs, features_file=views, ensemble=ensemble, out=out),
        lambda out: score.command(walks, **inputs, out=out),
        lambda out: search.command([ensemble], **inputs, features=views, out=out),
        lambda out: report.command(ensemble, **inputs, features_file=views, out=out),
        lambda out: average.command(ensemble, out),
        lambda out: features.command(tmp_path, "encoder", out),
        lambda out: export_ensemble(ensemble, out),
    ]
    before = contents(tmp_path)
    for command in commands:
        for out in [*before, data]:
            with pytest.raises(InputError, match=r"would be lost|must end in \.html"):
                command(out)
    assert contents(tmp_path) == before

    save(tmp_path / "page.report.json", {"mine": 1})
    with pytest.raises(InputError, match="not a report's numbers"):
        commands[3](tmp_path / "page.html")
    for command, name in zip(
        commands, ["eval.json", "flat.json", "found.json", "r.html", "mean"], strict=False
    ):
        (tmp_path / name).touch()
        command(tmp_path / name)
        first = (tmp_path / name).stat().st_ino
        command(tmp_path / name)
        assert (tmp_path / name).stat().st_ino != first


def test_one_holder_at_a_time_although_each_removes_the_folder(tmp_path):
    inside, most = [], []

    def work(_):
        with locked(tmp_path / "work", wait=True):
            inside.append(1)
            time.sleep(0.001)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(120)))
    assert most == [1] * 120
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("killed_at", ["draft.mkdir(); die()", "draft.mkdir(); Path.replace = die"])
def test_the_next_run_clears_what_a_killed_one_left_and_keeps_the_old_output(tmp_path, killed_at):
    save(tmp_path / "bundle/manifest.json", "old")
    script = (
        "import os, sys\nfrom pathlib import Path\nfrom vlnse.base.files import atomic\n"
        "def die(*_): os.kill(os.getpid(), 9)\n"
        f"with atomic(Path(sys.argv[1])) as draft: {killed_at}"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "bundle"]).returncode == -9
    assert list(tmp_path.glob(".*"))
    (tmp_path / ".bundle.ab12cd34.partial/bundle").mkdir(parents=True)
    check_output(tmp_path / "bundle", "a bundle", lambda path: True)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    assert json.loads((tmp_path / "bundle/manifest.json").read_text()) == "old"


def test_a_full_disk_names_the_output(tmp_path):
    with pytest.raises(InputError, match=r"Could not write .*out\.json: Full"), atomic(tmp_path / "out.json"):
        raise OSError(errno.ENOSPC, "Full")


@pytest.mark.parametrize("command", ["search", "export"])
def test_commands_on_a_full_disk_name_their_output(data, tmp_path, command):
    for seed in range(2):
        save_snapshot(tmp_path / f"{seed}.safetensors", make_member(width=8, seed=seed))
    write_tsv(views := tmp_path / "views.tsv", panoramas())
    ensemble, out = write_ensemble(tmp_path, "0.safetensors", "1.safetensors"), tmp_path / "out/result"
    eval.command(data, views, "val", ensemble=ensemble)  # converts the features while there is room
    arguments = {
        "search": ["vlnse", "search", ensemble, "--data", data, "--features", views, "--split", "val"],
        "export": ["vlnse-export", "--ensemble", ensemble],
    }

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    said = refusal(*arguments[command], "--out", out, preexec_fn=fill_the_disk)
    assert said.splitlines()[-1].startswith(f"error: Could not write {out}")
    assert not out.exists() and not list(out.parent.rglob("*.partial"))
