import pytest

from tests.commands import run_json
from tests.world.building import entry, save
from vlnse.base.errors import InputError
from vlnse.data.r4r import build_r4r
from vlnse.world.splits import load_split


@pytest.fixture
def r2r(data):
    paths = [entry(1, "ab", ["East. ", "Right"]), entry(2, "cde", ["Up.", "Climb."]), entry(3, "bf", ["On."])]
    save(data / "R2R_train.json", paths)
    return data


def test_paths_are_joined_where_one_ends_near_the_start_of_another(r2r):
    built = run_json("vlnse", "data", "r4r", "--data", r2r)
    assert built == {"R4R_train": {"file": str(r2r / "R4R_train.json"), "paths": 2, "instructions": 6}}
    assert [(e.id, "".join(e.path), e.instruction) for e in load_split(r2r, "R4R_train").episodes] == [
        ("0_0", "abcde", "East. Up."),
        ("0_1", "abcde", "East. Climb."),
        ("0_2", "abcde", "Right Up."),
        ("0_3", "abcde", "Right Climb."),
        ("1_0", "abf", "East. On."),
        ("1_1", "abf", "Right On."),
    ]


def test_another_r4r_file_is_replaced_only_on_request(r2r):
    save(r2r / "R4R_train.json", [entry(1, "ab")])
    with pytest.raises(InputError, match="not an R4R file"):
        build_r4r(r2r, [], r2r, overwrite=True)
    theirs = save(r2r / "R4R_train.json", [entry(1, "ab", first_path_id=1)]).read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        build_r4r(r2r, [], r2r, overwrite=False)
    assert (r2r / "R4R_train.json").read_bytes() == theirs
    assert build_r4r(r2r, [], r2r, overwrite=True) == build_r4r(r2r, [], r2r, overwrite=False)


def test_splits_that_give_no_pairs_are_refused(data):
    save(data / "R2R_test.json", [entry(1, "a")])
    for name, message in {"test": "has no goals", "val": "No path of val ends within 3 m"}.items():
        with pytest.raises(InputError, match=message):
            build_r4r(data, [name], data, overwrite=False)


def test_val_seen_has_the_published_size(reference, tmp_path):
    built = build_r4r(reference / "r2r", ["val_seen"], tmp_path, overwrite=False)["R4R_val_seen"]
    episodes = load_split(reference / "r2r", built.file).episodes
    assert (len({episode.path_id for episode in episodes}), len(episodes)) == (115, 1035)
