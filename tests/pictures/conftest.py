import pytest

from benchmarks.painting import make_picture_bundle, scenery
from tests.pictures.support import turned, write_encoder
from tests.servers import serving
from vlnse.pictures.extraction import extract_features
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.world.features import open_features


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("tiny encoder"))


@pytest.fixture(scope="session")
def encoder(encoder_folder):
    return load_encoder(str(encoder_folder))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The scan "flat". `turned` is `hall` from a camera that has turned 30 degrees to the right."""
    scan = tmp_path_factory.mktemp("photos") / "flat"
    scan.mkdir()
    scenery(720, 360).save(scan / "hall.png")
    turned(scenery(720, 360), 60).save(scan / "turned.png")
    scenery(1024, 512, seed=1).save(scan / "küche.JPG")
    return scan


@pytest.fixture(scope="session")
def views(photos, encoder_folder):
    extract_features(photos.parent, str(encoder_folder), out := photos.parent / "views.hdf5")
    return open_features(out)


@pytest.fixture(scope="session")
def picture_bundle(encoder, tmp_path_factory):
    return make_picture_bundle(tmp_path_factory.mktemp("pictures") / "bundle", encoder.spec)


@pytest.fixture(scope="session")
def picture_server(picture_bundle):
    with serving(picture_bundle) as running:
        yield running
