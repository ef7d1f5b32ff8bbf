import pytest

from tests.world.building import write_data
from vlnse.world.splits import load_split


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "mes données")


@pytest.fixture
def split(data):
    return load_split(data, "val")


@pytest.fixture
def graph(split):
    return split.graphs["house"]
