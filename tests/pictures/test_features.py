import json
import resource
import shutil

import h5py
import numpy as np
import pytest
import transformers

from benchmarks.painting import scenery
from tests.commands import refusal
from tests.pictures.support import write_encoder
from vlnse.base.errors import InputError
from vlnse.base.locks import locked
from vlnse.pictures.extraction import extract_features
from vlnse.pictures.folders import find_viewpoints
from vlnse.pictures.store import Store
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.world.features import open_features


@pytest.fixture
def images(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "images/flat").parent


def test_the_file_records_its_encoder(views, encoder):
    assert (len(views), views.width) == (3, 32)
    assert views.identity.encoder == encoder.spec.model_dump(mode="json")


def test_turning_a_photo_by_30_degrees_moves_its_features_one_column(views):
    hall, turned = (views.panorama("flat", name).reshape(3, 12, -1) for name in ("hall", "turned"))
    np.testing.assert_allclose(turned, np.roll(hall, -1, axis=1), atol=1e-5)
    assert np.abs(turned - hall).max(2).min() > 1e-2


def test_an_interrupted_run_resumes_to_the_same_file(images, encoder_folder, views, tmp_path, monkeypatch):
    out, add = tmp_path / "out/views.hdf5", Store.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "add", add_and_stop)
        extract_features(images, str(encoder_folder), out)
    assert not out.exists()
    assert extract_features(images, str(encoder_folder), out).encoded == 2
    assert open_features(out).digest == views.digest
    assert list(out.parent.iterdir()) == [out]
    assert extract_features(images, str(encoder_folder), out).encoded == 0


def test_a_later_run_encodes_what_changed_and_loses_nothing(images, encoder_folder, views, tmp_path):
    out = shutil.copy(views.path, tmp_path / "views.hdf5")
    (images / "flat/turned.png").replace(images / "flat/hall.png")
    scenery(64, 32).save(images / "flat/attic.jpeg")
    (images / "flat/._attic.jpeg").write_text("a Mac's")
    (images / "flat/notes.txt").write_text("mine")
    moved = shutil.copytree(encoder_folder, tmp_path / "moved")
    assert extract_features(images, str(moved), out)[1:] == (4, 2)
    found = open_features(out)
    for name, before in [("hall", "turned"), ("turned", "turned"), ("küche", "küche")]:
        assert np.array_equal(found.panorama("flat", name), views.panorama("flat", before))


def test_other_files_and_other_encoders_features_are_left_alone(images, views, tmp_path):
    other = write_encoder(tmp_path / "other", seed=1)
    (tmp_path / "mine.hdf5").write_text("mine")
    for out, reason in [(views.path, "another encoder"), (tmp_path / "mine.hdf5", "would be lost")]:
        before = out.read_bytes()
        with pytest.raises(InputError, match=reason):
            extract_features(images, str(other), out)
        assert out.read_bytes() == before


def test_bad_pictures_are_named_together_before_the_encoder_loads(images, tmp_path):
    (images / "flat/cut.png").write_bytes((images / "flat/hall.png").read_bytes()[:5000])
    scenery(64, 48).save(images / "flat/snap.jpg")
    scenery(64, 32).save(images / "flat/web.webp")
    said = refusal("vlnse", "features", images, "--encoder", tmp_path, "--out", tmp_path / "views.hdf5")
    assert all(part in said for part in ("cut.png is cut off", "snap.jpg has 64 x 48", "web.webp is neither"))


def test_wrong_layouts_are_refused(images, tmp_path):
    with pytest.raises(InputError, match="no pictures at <scan>/<viewpoint>"):
        extract_features(images / "flat", str(tmp_path), tmp_path / "views.hdf5")
    scenery(64, 32).save(images / "flat/hall.jpg")
    with pytest.raises(InputError, match="both show flat_hall"):
        extract_features(images, str(tmp_path), tmp_path / "views.hdf5")


def test_with_data_pictures_take_the_names_of_the_graphs_viewpoints(images, tmp_path):
    (tmp_path / "connectivity").mkdir()
    nodes = [{"image_id": name, "pose": [0] * 16} for name in ("hall", "turned", "küche", "door", "bay_360")]
    (tmp_path / "connectivity/flat_connectivity.json").write_text(json.dumps(nodes))
    for name in ("door_equirectangular.jpg", "bay_360.jpg"):
        scenery(64, 32).save(images / "flat" / name)
    keys = {viewpoint.key for viewpoint in find_viewpoints(images, tmp_path)}
    assert keys == {f"flat_{node['image_id']}" for node in nodes}
    scenery(64, 32).save(images / "flat/IMG_0012.jpg")
    with pytest.raises(InputError, match=r"no viewpoint of .* is named like IMG_0012\.jpg"):
        find_viewpoints(images, tmp_path)


def test_a_full_disk_is_named_and_saved_work_is_checked(images, encoder_folder, views, tmp_path):
    out = tmp_path / "out/views.hdf5"

    def leave_room_for_the_parts_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    arguments = "features", images, "--encoder", encoder_folder, "--out", out
    said = refusal("vlnse", *arguments, preexec_fn=leave_room_for_the_parts_only)
    assert said.splitlines()[-1].startswith(f"error: Could not write {out}: ")
    [parts] = out.parent.iterdir()
    with locked(parts), pytest.raises(InputError, match="Another process"):
        extract_features(images, str(encoder_folder), out)

    damaged = next(parts.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-8] + bytes(8))
    assert extract_features(images, str(encoder_folder), out).encoded == 1
    assert open_features(out).digest == views.digest

    with h5py.File(out) as file:
        place = file["flat_hall"].id.get_chunk_info(0).byte_offset
    with out.open("r+b") as file:
        file.seek(place)
        file.write(bytes(8))
    assert extract_features(images, str(encoder_folder), out).encoded == 1
    assert open_features(out).digest == views.digest


def test_loading_an_encoder_leaves_the_log_level_as_it_was(encoder_folder):
    transformers.logging.set_verbosity_warning()
    load_encoder(str(encoder_folder))
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
