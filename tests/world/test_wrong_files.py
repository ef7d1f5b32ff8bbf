"""A file of the wrong kind is named for what it is, and only one that ends early is called cut off."""

import json

import pytest

from tests.world.building import entries, entry, save
from vlnse.base.errors import InputError
from vlnse.members.ensemble_file import MemberEntry, read_ensemble_file
from vlnse.members.loading import load_member
from vlnse.search.sources import find_contenders
from vlnse.world.features import open_features
from vlnse.world.graph import graph_file, load_graph
from vlnse.world.splits import load_split
from vlnse.world.trajectories import read_submission

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    ("content", "name"), [(POINTER, "a Git LFS pointer"), ("<!DOCTYPE html>", "a web page")]
)
def test_every_reader_names_a_placeholder(data, split, content, name):
    (file := graph_file(data, "other")).write_text(content)
    for read in [
        lambda: load_graph(data, "other"),
        lambda: load_split(data, str(file)),
        lambda: read_submission(file, split),
        lambda: open_features(file),
        lambda: read_ensemble_file(file),
        lambda: load_member(MemberEntry(path=str(file), sha256="of the real file")),
    ]:
        with pytest.raises(InputError, match=f"is {name}, not the file"):
            read()


def test_a_search_does_not_leave_out_pointers_in_silence(tmp_path):
    (tmp_path / "best_val_unseen").write_text(POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        find_contenders([tmp_path])


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([{"bboxes": [], "path": [["a"]]}], "SOON"),
        ([{"scan": "house", "planner_path": ["a"], "dialog_history": []}], "CVDN"),
        ({"episodes": [{"scene_id": "house.glb"}]}, "Habitat"),
        ({"1": entry(1, "ab")}, "a JSON object, with keys such as '1', where a list belongs"),
        ({"data": entries()}, "a JSON object"),
    ],
)
def test_other_benchmarks_and_layouts_are_named(data, content, name, indent):
    (data / "R2R_val.json").write_text(json.dumps(content, indent=indent))
    with pytest.raises(InputError, match=f"holds {name}"):
        load_split(data, "val")


def test_only_a_file_that_ends_early_is_called_cut_off(data):
    for file in (data / "R2R_val.json", graph_file(data, "house")):
        whole = file.read_text()
        for broken, cut in [(whole[: len(whole) // 2], True), (whole.replace(",", ",,", 1), False)]:
            file.write_text(broken)
            with pytest.raises(InputError) as error:
                load_split(data, "val")
            assert ("cut off" in str(error.value)) == cut
        file.write_text(whole)


def test_a_splits_digest_is_the_one_that_saved_runs_hold(data, split):
    assert split.digest == "55bf2ca6047850d82c58e8c138c7933c733d4949fa20993f95a4ed0c0aebe469"
    save(data / "R2R_val.json", [each | {"midstop": each["path"][1]} for each in entries()])
    assert load_split(data, "val").digest != split.digest
