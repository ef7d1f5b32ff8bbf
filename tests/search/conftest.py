import pytest

from tests.members import make_member
from tests.search.support import save_members
from vlnse.demo.houses import write_world
from vlnse.world.features import open_features
from vlnse.world.splits import load_split


@pytest.fixture(scope="session")
def houses(tmp_path_factory):
    return write_world(tmp_path_factory.mktemp("houses"), houses=1, unseen=4)


@pytest.fixture(scope="session")
def features(houses):
    return open_features(houses.features)


@pytest.fixture(scope="session")
def split(houses):
    whole = load_split(houses.data, "val_unseen")
    return whole.subset(whole.episodes[::5])


@pytest.fixture(scope="session")
def seeded(tmp_path_factory, features):
    """A folder of four candidates."""
    folder = tmp_path_factory.mktemp("seeded")
    archs = ["prevalent", "past-action", "envdrop", "past-action"]
    save_members(
        folder,
        [make_member(arch, 32, 1, features.width, seed, max_moves=5) for seed, arch in enumerate(archs)],
    )
    return folder
