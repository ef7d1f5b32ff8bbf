import json
import zipfile

import h5py
import numpy as np
import pytest
import torch

from tests.world.building import panoramas, tsv_lines
from vlnse.base.errors import InputError
from vlnse.world.features import open_features, write_tsv

HEADER = "scanId\tviewpointId\timage_w\timage_h\tvfov\tfeatures"


def tsv(path, rows):
    write_tsv(path, rows)
    return path


def hdf5(path, rows, attributes=(), **options):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for scan, viewpoint, views in rows:
            file.create_dataset(f"{scan}_{viewpoint}", data=views, **options)
    return path


def text(path, lines, end="\n", encoding="utf-8"):
    path.write_bytes(end.join(lines).encode(encoding))
    return path


def reversed_columns(lines):
    return ["\t".join(line.split("\t")[::-1]) for line in lines]


FORMS = {
    "no last line end": lambda path, rows: text(path, tsv_lines(rows)),
    "windows": lambda path, rows: text(path, [*tsv_lines(rows), "", ""], "\r\n", "utf-8-sig"),
    "header": lambda path, rows: text(path, [HEADER, *tsv_lines(rows)], "\r\n", "utf-8-sig"),
    "other columns": lambda path, rows: text(path, reversed_columns([HEADER, *tsv_lines(rows)])),
    "reordered and repeated": lambda path, rows: tsv(path, rows[::-1] + rows[:2]),
    "hdf5": hdf5,
    "hdf5 gzip float64": lambda path, rows: hdf5(path, rows, dtype="float64", compression="gzip"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [1, 37])
def test_every_form_gives_the_same_features(tmp_path, split, form, width):
    rows = panoramas(width)
    features = open_features(FORMS[form](tmp_path / "vues d'été", rows))
    features.require(split)
    for scan, viewpoint, views in rows:
        np.testing.assert_array_equal(features.panorama(scan, viewpoint), views, strict=True)
    clean = open_features(tsv(tmp_path / "clean.tsv", rows))
    assert (features.width, features.digest, features.identity) == (width, clean.digest, clean.identity)


def test_logits_are_dropped_on_request_or_where_the_width_makes_it_plain(tmp_path, capsys):
    rows = panoramas(1768)
    path = hdf5(tmp_path / "vit.hdf5", rows)
    clean = open_features(hdf5(tmp_path / "clean.hdf5", [(s, v, views[:, :768]) for s, v, views in rows]))
    assert open_features(path).width == 1768
    assert "--drop-logits" in capsys.readouterr().err
    for features in (open_features(path, drop_logits=True), open_features(path, width=768)):
        np.testing.assert_array_equal(features.panorama("house", "a"), rows[0][2][:, :768])
        assert (features.digest, features.identity) == (clean.digest, clean.identity)
    with pytest.raises(InputError, match="1768 wide, but the members need 512"):
        open_features(path, width=512)
    with pytest.raises(InputError, match="too few to end in 1,000 logits"):
        open_features(clean.path, drop_logits=True)


@pytest.mark.parametrize("seed", range(5))
def test_identity_survives_half_precision_and_subsets_but_not_another_encoder(tmp_path, seed):
    rows = panoramas(256, f"encoder {seed}")
    ours = open_features(tsv(tmp_path / "ours.tsv", rows))
    halved = open_features(hdf5(tmp_path / "half.h5", rows[:3], dtype="float16"))
    other = open_features(tsv(tmp_path / "other.tsv", panoramas(256, "other")))
    assert list(halved.identity.probes) == list(ours.identity.probes) == ["house_a"]
    assert ours.identity.conflict(halved.identity) is None
    assert "values differ" in ours.identity.conflict(other.identity)
    assert len({ours.digest, halved.digest, other.digest}) == 3


def test_probes_stay_as_saved_snapshots_recorded_them(tmp_path):
    features = open_features(tsv(tmp_path / "f.tsv", [("s", "v", np.arange(72).reshape(36, 2))]))
    assert features.identity.probes == {"s_v": [-124, 46, -244, 172, 34, 368, 176, -404]}


def test_the_origin_comes_from_the_caller_then_the_file_then_its_name(tmp_path):
    encoder = {"model": "clip", "size": 224}
    path = hdf5(tmp_path / "f.h5", panoramas(), {"name": "clip", "encoder": json.dumps(encoder)})
    assert (open_features(path).identity.name, open_features(path).identity.encoder) == ("clip", encoder)
    assert open_features(path, name="mine").identity.name == "mine"
    for stem, name in {
        "ResNet-152-places365": "places365",
        "ResNet-152-imagenet": "imagenet",
        "pth_vit_base_patch16_224_imagenet_r2r.e2e.ft.22k": "vit-b16-e2e",
        "f": None,
    }.items():
        assert open_features(tsv(tmp_path / f"{stem}.tsv", panoramas())).identity.name == name


def test_a_viewpoint_off_every_path_is_still_required(tmp_path, split):
    features = open_features(tsv(tmp_path / "f.tsv", [row for row in panoramas() if row[1] != "c"]))
    with pytest.raises(InputError, match=r"1 of the 7 viewpoints .* c in building house"):
        features.require(split)


@pytest.mark.parametrize("write", [tsv, hdf5])
def test_a_file_cut_off_anywhere_is_refused_before_a_run(tmp_path, split, write):
    whole = write(tmp_path / "whole", panoramas()).read_bytes()
    for length in [*range(20, len(whole) - 1, 397), len(whole) - 2, len(whole) - 1 - 192]:
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut off|the whole file"):
            open_features(tmp_path / "cut").require(split)


@pytest.mark.parametrize(
    ("write", "extra", "message"),
    [
        (tsv, ("house", "z", np.full((36, 8), np.nan)), "house_z hold NaN or infinity"),
        (hdf5, ("house", "z", np.full((36, 8), 1e300)), "house_z hold NaN or infinity"),
        (tsv, ("house", "a", np.zeros((36, 8))), "two different sets of features for house_a"),
        (hdf5, ("house", "z", np.zeros((36, 9))), "house_z has 9 features a view"),
        (hdf5, ("house", "z", np.zeros((12, 8))), r"house_z is not a dataset of \(36, width\)"),
        (hdf5, ("house", "z/nested", np.zeros((36, 8))), "house_z is not a dataset"),
    ],
)
def test_faulty_rows_are_named(tmp_path, write, extra, message):
    with pytest.raises(InputError, match=message):
        open_features(write(tmp_path / "f", [*panoramas(), extra]))


def test_other_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "f.zip", "w") as archive:
        archive.writestr("f.tsv", "")
    torch.save({"house_a": torch.zeros(36, 8)}, tmp_path / "f.pt")
    np.savez(tmp_path / "f.npz", house_a=np.zeros((36, 8)))
    np.save(tmp_path / "f.npy", np.zeros((36, 8)))
    (tmp_path / "db").mkdir()
    (tmp_path / "db/data.mdb").touch()
    for path, message in [
        (tmp_path / "f.zip", "Unpack it"),
        (tmp_path / "f.pt", "is a PyTorch file, and only TSV and HDF5 are read"),
        (tmp_path / "f.npz", "is a NumPy file"),
        (tmp_path / "f.npy", "is a NumPy file"),
        (tmp_path / "db", "is an LMDB database"),
        (text(tmp_path / "page.tsv", ["<html>", "</html>"]), "is a web page"),
        (text(tmp_path / "notes.tsv", ["some", "notes"]), "line 1: expected the tab-separated fields"),
        (text(tmp_path / "empty.tsv", [HEADER]), "holds no view features"),
    ]:
        with pytest.raises(InputError, match=message):
            open_features(path)
