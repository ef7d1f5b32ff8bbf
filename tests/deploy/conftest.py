import pytest

from tests.members import make_bundle


@pytest.fixture(scope="session")
def deployed_bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("deployed"), members=3)
