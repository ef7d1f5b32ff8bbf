"""One building through training and search, alone, from a member, and beside other buildings."""

import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.building import Building
from tests.commands import run
from tests.core.authors import write_member
from tests.robot.support import write_site
from tests.training.small_world import brief_run, brief_setup
from vlnse.base.distributed import Group
from vlnse.demo.houses import FEATURE_WIDTH, World
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.members.snapshot import read_header
from vlnse.search import summary
from vlnse.search.run import search
from vlnse.search.strategy import Settings
from vlnse.site.mapping import map_site
from vlnse.site.routes import write_routes
from vlnse.training.setup import architecture_to_continue
from vlnse.world.features import write_tsv
from vlnse.world.graph import load_graph
from vlnse.world.routes import routes_of
from vlnse.world.splits import halves, load_split

ALONE = ("train_split=train", "val_split=val:a")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, random = write_site(tmp_path_factory.mktemp("site")), np.random.default_rng(0)
    write_routes(folder, folder, 10)
    views = (
        ("office", id, random.exponential(1, (36, FEATURE_WIDTH)).astype(np.float32))
        for id in load_graph(folder, "office").viewpoints
    )
    write_tsv(folder / "views.tsv", views)
    return World(folder, folder / "views.tsv")


def test_the_halves_of_one_building_share_no_route(site):
    whole = load_split(site.data, "val")
    a, b = (routes_of(half.episodes) for half in halves(whole))
    assert a.isdisjoint(b) and a | b == routes_of(whole.episodes) and min(len(a), len(b)) > 5
    assert len({episode.path_id for episode in whole.episodes}) == len({e.path for e in whole.episodes})


def test_search_says_that_routes_are_held_out_only_where_they_are(site, tmp_path):
    def said(members, choose_on, report_on):
        split, other = (load_split(site.data, name) for name in (choose_on, report_on))
        out = tmp_path / "best.json"
        found = search(members, split, site.features, out, Settings(size=1), Group(), holdout=other)
        assert not found.provenance.holdout.held_out  # the building never is
        return summary.as_text(found, out).partition(f"On {report_on} ")[2].splitlines()[0]

    short = ("periods=1", "model.max_moves=2")
    [clean] = brief_run(site, tmp_path / "clean", *ALONE, *short)
    assert "only routes held out" in said([clean], "val:a", "val:b")
    assert "not held out" in said([clean], "val:b", "val:a")  # the snapshots were selected there
    assert "not held out" in said([clean], "val", "val:b")
    [tainted] = brief_run(site, tmp_path / "tainted", "train_split=val:b", "val_split=val:a", *short)
    [heir] = brief_run(site, tmp_path / "heir", *ALONE, *short, f"init={tainted}")
    assert "not held out" in said([heir], "val:a", "val:b")


@pytest.mark.parametrize("arch", ["prevalent", "envdrop"])
def test_a_member_keeps_its_words_and_learns_those_of_the_site(world, site, tmp_path, arch):
    [first] = brief_run(world, tmp_path / "first", "periods=1", f"arch={arch}")
    before = load_member(MemberEntry(path=str(first)))
    setup = brief_setup(site, *ALONE, f"arch={arch}", f"init={first}")
    policy, report = setup.fresh_policy(0)
    assert len(report) == 1  # nothing left fresh, and nothing unused
    for key, weight in before.policy.state_dict().items():
        assert torch.equal(
            torch.atleast_1d(policy.state_dict()[key])[: len(torch.atleast_1d(weight))], weight
        )
    assert before.tokenizer.familiarity("the workshop").unknown == ["workshop"]
    assert setup.tokenizer.familiarity("the workshop").unknown == []
    assert np.array_equal(*(each.tokenizer.encode("pass the sofa", 80).ids for each in (before, setup)))


def test_the_architecture_comes_from_the_member(site, tmp_path):
    write_member(tmp_path, "envdrop")
    assert architecture_to_continue(str(tmp_path / "envdrop")) == "envdrop"
    [first] = brief_run(site, tmp_path / "first", *ALONE, "periods=1", "arch=oscar")
    sources = ("--data", site.data, "--features", site.features, "--val-split", "val:a", "--init", first)
    brief = ("--preset", "tiny", "--iterations", 1, "--set", "periods=1", "--set", "batch=2")
    run("vlnse", "train", *sources, *brief, "--out", tmp_path / "second")
    assert json.loads((tmp_path / "second" / "run.json").read_text())["config"]["arch"] == "oscar"


def test_a_site_mixes_with_another_data_folder(world, site, tmp_path):
    shutil.copy(world.features, both := tmp_path / "both.tsv")
    with both.open("ab") as file:
        file.write(site.features.read_bytes())
    mixed = (f"augmented={site.data / 'R2R_train.json'}", f"val_split={site.data / 'R2R_val.json'}:a")
    [snapshot] = brief_run(World(world.data, both), tmp_path / "run", *mixed, "periods=1")
    assert {"office", "house000"} <= set(read_header(snapshot).history.trained_on)
    member = load_member(MemberEntry(path=str(snapshot)))
    assert member.tokenizer.familiarity("pass the sofa, then find the workshop").unknown == []
    assert member.spec.max_moves == 20  # twice the site's longest route


@pytest.mark.parametrize("spelt", [False, True])
def test_names_in_any_script_are_known_once_they_are_trained_on(tmp_path, spelt):
    """A vocabulary like BERT's can spell them, which otherwise marks a word that it has never met."""
    places = "add: {厨房: [3, 9], кухня: [9, 9], रसोई: [15, 9]}"
    (tmp_path / "places.yaml").write_text(places)
    graph = map_site(Building().write_map(tmp_path / "office.yaml"), tmp_path, 0.25)[0]
    write_routes(tmp_path, tmp_path)
    write_tsv(
        tmp_path / "views.tsv", (("office", each.id, np.ones((36, 8), "f4")) for each in graph.included)
    )
    letters = ["a", *"厨房", *"кухня", *"дом"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{each}" for each in letters)]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    own = [f"vocab={tmp_path / 'vocab.txt'}"] * spelt
    [snapshot] = brief_run(
        World(tmp_path, tmp_path / "views.tsv"), tmp_path / "run", *ALONE, *own, "periods=1"
    )
    tokenizer = load_member(MemberEntry(path=str(snapshot))).tokenizer
    assert tokenizer.familiarity("Go to the 厨房, the Кухня, the रसोई, the дом.").unknown == ["дом"]
