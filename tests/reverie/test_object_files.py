"""Objects' features and boxes, in the forms that people hold them."""

import json
import pickle
import shutil

import h5py
import lmdb
import msgpack
import numpy as np
import pytest

from vlnse.base.errors import InputError
from vlnse.data.catalogue import public_files
from vlnse.data.check import check_folder
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import features_for
from vlnse.world.simulator import Simulator
from vlnse.world.splits import load_split

WANTED = FeatureIdentity(width=32, objects=FeatureIdentity(width=32))


@pytest.fixture(scope="module")
def split(world):
    return load_split(world.data, "REVERIE_val_unseen")


@pytest.fixture(scope="module")
def records(world, split):
    with h5py.File(world.objects) as file:
        keys = [key for key in file if key.partition("_")[0] in split.scans]
        return {key: {"fts": file[key][...], **file[key].attrs} for key in keys}


def shown(world, split, path, wanted=WANTED):
    features = features_for(wanted, world.features, split, objects=path)
    seen = Simulator(split.graphs, features, split.episodes).observe(range(len(split.episodes)))
    return [(each.parts["objects"].ids, each.parts["objects"].values.round(2).tolist()) for each in seen]


def write_hdf5(path, records, **changes):
    with h5py.File(path, "w") as file:
        for key, record in records.items():
            record = {name: changes.get(name, lambda same: same)(each) for name, each in record.items()}
            dataset = file.create_dataset(key, data=record.pop("fts"))
            dataset.attrs.update({name: each for name, each in record.items() if each is not None})
        file.create_dataset("house999_empty", shape=(0,), dtype="f4")
    return path


def as_msgpack_numpy(value):
    fields = {b"nd": isinstance(value, np.ndarray), b"type": value.dtype.str, b"data": value.tobytes()}
    return fields | {b"kind": b"", b"shape": value.shape} if fields[b"nd"] else fields


def write_lmdb(path, records, **fields):
    with lmdb.open(str(path), map_size=2**24) as store, store.begin(write=True) as out:
        for key, own in records.items():
            boxes = np.hstack([own["sizes"] * 0 + 5, own["sizes"]])
            record = {"fts": own["fts"], "obj_ids": [np.int64(each) for each in own["obj_ids"]]}
            record |= {"centers": own["directions"].tolist(), "bboxes": boxes} | fields
            out.put(key.encode(), msgpack.packb(record, default=as_msgpack_numpy))
    return path


@pytest.mark.parametrize(
    "changes",
    [
        {"obj_ids": lambda ids: ids.astype("S")},
        {"obj_ids": lambda ids: ids.astype(int)},
        {"obj_ids": lambda ids: ids.astype(float)},
        {"sizes": lambda sizes: sizes.astype("f4")},
        {"fts": lambda rows: np.pad(rows, [(0, 0), (0, 1000)], constant_values=5)},
        None,
    ],
)
def test_each_likely_form_shows_the_same_objects(world, split, records, tmp_path, changes):
    path = write_hdf5(tmp_path / "o.hdf5", records, **changes) if changes else write_lmdb(tmp_path, records)
    expected = shown(world, split, world.objects)
    assert shown(world, split, path) == expected
    assert {0, 3} <= {len(ids) for ids, _ in expected}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fts": lambda rows: rows[:, :16]}, "16 wide, but the members need 32"),
        ({"fts": lambda rows: rows * np.nan}, "NaN or infinity"),
        ({"obj_ids": lambda ids: ["7"] * len(ids)}, "the id '7' is repeated"),
        ({"obj_ids": lambda ids: [f"x{each}" for each in ids]}, "none of the objects that split"),
        ({"obj_ids": lambda ids: None}, "it has no obj_ids"),
        ({"sizes": lambda sizes: sizes / 640}, "size in pixels"),
        ({"sizes": lambda sizes: np.vstack([sizes, sizes])}, r"rows of features and \d sizes"),
        ({"directions": np.degrees}, "in degrees"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(world, split, records, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        shown(world, split, write_hdf5(tmp_path / "o.hdf5", records, **changes))


def test_too_many_missing_and_other_objects_are_refused(world, split, records, tmp_path):
    key, first = next(iter(records.items()))
    crowd = {name: each[[0] * 129] for name, each in first.items()} | {"obj_ids": np.arange(129)}
    trained = features_for(WANTED, world.features, objects=world.objects).identity
    others = write_hdf5(tmp_path / "others.hdf5", records, fts=lambda rows: rows[:, ::-1])
    for path, cause in [
        (write_hdf5(tmp_path / "crowd.hdf5", records | {key: crowd}), "129 objects, and the limit is 128"),
        (write_hdf5(tmp_path / "one.hdf5", {key: first}), "has no object in building"),
        (others, "object features are not those of"),
        (world.features, "neither an HDF5 file nor an LMDB folder"),
        (None, "Give their features with --objects"),
    ]:
        with pytest.raises(InputError, match=cause):
            shown(world, split, path, trained)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_in_an_lmdb_folder_is_unpickled_and_a_cut_one_is_refused(world, split, records, tmp_path):
    pickled = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1]}
    pickled[b"data"] = pickle.dumps(Touches(tmp_path / "ran"))
    with pytest.raises(InputError, match="pickled array, which is never loaded"):
        shown(world, split, write_lmdb(tmp_path / "pickled", records, obj_ids=pickled))
    assert not (tmp_path / "ran").exists()
    file = write_lmdb(tmp_path / "cut", records) / "data.mdb"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(InputError, match="cut off"):
        shown(world, split, file.parent)


def test_the_benchmarks_own_boxes_give_the_same_goals(world, split, tmp_path):
    shutil.copy(world.data / "REVERIE_val_unseen.json", tmp_path)
    (tmp_path / "connectivity").symlink_to(world.data / "connectivity")
    with pytest.raises(InputError, match=r"Put BBoxes\.json beside it"):
        load_split(tmp_path, "val_unseen")
    (tmp_path / "BBox").mkdir()
    with pytest.raises(InputError, match=r"which no viewpoint of house\d+ sees"):
        load_split(tmp_path, "val_unseen")
    for key, objects in json.loads((world.data / "BBoxes.json").read_text()).items():
        unseen = {split.episodes[0].target: {"name": "hidden", "visible_pos": [], "bbox2d": []}}
        (tmp_path / "BBox" / f"{key}.json").write_text(json.dumps({key.partition("_")[2]: unseen | objects}))
    assert load_split(tmp_path, "val_unseen").episodes == split.episodes


def test_a_name_that_both_benchmarks_have_is_reveries_only_with_objects(world):
    assert not load_split(world.data, "val_unseen:a").seeks_objects
    assert load_split(world.data, "val_unseen:a", objects=world.objects).name == "REVERIE_val_unseen:a"


def test_a_folder_laid_out_as_duets_is_checked_with_its_objects(world, records, tmp_path):
    shutil.copytree(world.data / "connectivity", tmp_path / "R2R/connectivity")
    (annotations := tmp_path / "REVERIE/annotations").mkdir(parents=True)
    for name in ("BBoxes.json", "REVERIE_val_unseen.json", "REVERIE_train.json"):
        shutil.copy(world.data / name, annotations)
    (annotations / "REVERIE_val_seen.json").write_text('[{"scan": ')
    unseen_only = write_hdf5(tmp_path / "objects.h5", records)
    found = check_folder(tmp_path / "REVERIE", public_files(), world.features, unseen_only)
    assert {each.subject: each.status for each in found} == {
        "Your own graphs": "ok",
        "--split REVERIE_train": "ok",
        "--split REVERIE_val_unseen": "ok",
        "REVERIE_val_seen.json": "broken",
        world.features.name: "ok",
        "features of REVERIE_train": "missing",
    }
