import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.browser import chromium
from tests.commands import run_json
from tests.members import make_member
from vlnse.base.distributed import Group
from vlnse.members.loading import load_members
from vlnse.members.snapshot import save_snapshot
from vlnse.report.page import write_report
from vlnse.report.study import Options, study
from vlnse.report.subject import load_subject
from vlnse.search.run import search
from vlnse.search.sources import find_contenders
from vlnse.search.strategy import Settings
from vlnse.world.features import open_features
from vlnse.world.splits import halves, load_split
from vlnse.world.text import tokenizer_from_texts

MARKUP = """</script><img src=x onerror="document.title='ran'"> <b>Walk</b> &amp; {{ 7 * 7 }} <!-- 去厨房"""


@pytest.fixture(scope="module")
def opened():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(opened):
    yield opened
    assert opened.errors() == []


@pytest.fixture(scope="session")
def made(world, trained_run, tmp_path_factory):
    """`vlnse report` on a held-out search of trained snapshots, with markup in their names and a text."""
    folder, features = tmp_path_factory.mktemp("report"), open_features(world.features)
    first, second = halves(load_split(world.data, "val_unseen"))
    entries = json.loads((world.data / "R2R_val_unseen.json").read_text())
    entries = [entry for entry in entries if entry["scan"] in second.scans]
    entries[0]["instructions"][0] = MARKUP
    (folder / "other.json").write_text(json.dumps(entries))
    second = load_split(world.data, str(folder / "other.json"))

    for member in load_members(find_contenders([trained_run])):
        history = member.history.model_copy(update={"selected_on": first.scans})
        save_snapshot(folder / "run" / f"<i>{member.name}.safetensors", replace(member, history=history))
    best, settings = folder / "best.json", Settings(size=3, min_size=3)  # a report needs several members
    found = search([folder / "run"], first, world.features, best, settings, Group(), holdout=second)

    inputs = ["--data", world.data, "--features", world.features, "--split", folder / "other.json"]
    options = [
        "--out",
        folder / "best.html",
        "--line-points",
        2,
        "--episodes",
        40,
        "--episode",
        second.episodes[0].id,
    ]
    numbers = run_json("vlnse", "report", "--ensemble", best, *inputs, *options)
    assert json.loads((folder / "best.report.json").read_text()) == numbers
    return SimpleNamespace(
        ensemble=best,
        page=folder / "best.html",
        numbers=numbers,
        findings=found,
        split=second,
        features=features,
        markup=MARKUP,
    )


@pytest.fixture(scope="session")
def seeded_report(world, tmp_path_factory):
    """Makes the report of members with seeded weights, on a dozen episodes."""
    split, features = load_split(world.data, "val_unseen"), open_features(world.features)
    split = split.subset(split.episodes[:: len(split.episodes) // 12])
    text = [episode.instruction for episode in split.episodes]

    @cache
    def make(arch, count):
        folder, tokenizer = tmp_path_factory.mktemp(arch), tokenizer_from_texts("word-pieces", text, 1)
        for seed in range(count):
            member = make_member(
                arch, width=features.width, seed=seed, vocab_size=tokenizer.size, max_moves=6
            )
            save_snapshot(folder / f"{arch}-{seed}.safetensors", replace(member, tokenizer=tokenizer))
        (folder / "all.json").write_text(
            json.dumps({"members": sorted(each.name for each in folder.iterdir())})
        )
        subject = load_subject(folder / "all.json")
        report = study(subject, split, features, torch.device("cpu"), Options(line_points=0))
        write_report(folder / "report.html", report)
        return SimpleNamespace(
            page=folder / "report.html",
            report=report,
            members=subject.members,
            split=split,
            features=features,
        )

    return make
