import pytest

from tests.commands import refusal, run, run_json
from tests.world.building import entry, panoramas, save
from vlnse.data.catalogue import public_files
from vlnse.data.check import check_folder
from vlnse.world.features import write_tsv


def findings(data, features=None):
    return {
        subject: (status, detail) for status, subject, detail in check_folder(data, public_files(), features)
    }


def test_ones_own_building_is_usable_without_the_public_files(data):
    save(data / "trajectories.json", [{"instr_id": "1_0", "trajectory": []}])
    save(data / "R2R_train.json", [entry(1, "ab")])
    result = run_json("vlnse", "data", "check", data)
    assert result["ok"]
    assert {finding["subject"]: finding["status"] for finding in result["findings"]} == {
        "house_connectivity.json": "warning",
        "--split train": "ok",
        "--split val": "ok",
        "trajectories.json": "skipped",
        "View features": "missing",
    }
    printed = run("vlnse", "data", "check", data).stdout
    assert "the graph is in 2 pieces" in printed and "island" in printed
    assert "fetch" not in printed and "cut off" not in printed


def test_an_empty_folder_is_told_where_the_public_files_come_from(tmp_path):
    status, detail = findings(tmp_path)["Navigation graphs"]
    assert status == "missing" and "from https://github.com/peteanderson80/" in detail


def test_misplaced_and_cut_off_files_are_pointed_out(data):
    name = "17DRP5sb8fy_connectivity.json"
    save(data / name, [])
    (data / "R2R_train.json").write_text('[{"scan": ')
    found = findings(data)
    assert (
        f"found {data / name}, which belongs at {data / 'connectivity' / name}"
        in found["Navigation graphs"][1]
    )
    assert found["R2R annotations"][0] == "changed"
    assert found["R2R_train.json"][0] == "broken"
    assert "cut off" in found["R2R_train.json"][1]


@pytest.mark.parametrize(("rows", "status"), [(7, "ok"), (6, "broken")])
def test_features_are_checked_against_the_splits(data, rows, status):
    write_tsv(data / "img_features/f.tsv", panoramas()[:rows])
    assert findings(data)["f.tsv"][1].startswith("8 wide")
    assert findings(data, data / "img_features/f.tsv")["f.tsv"][0] == status


def test_a_folder_without_a_usable_split_fails(tmp_path):
    save(tmp_path / "R2R_val.json", [entry(1, "ab")])
    assert "Building house has no graph" in findings(tmp_path)["R2R_val.json"][1]
    refusal("vlnse", "data", "check", tmp_path)
