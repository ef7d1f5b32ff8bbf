import pytest

from tests.members import make_bundle


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="session")
def other_bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("other"), members=1, seed=5)
