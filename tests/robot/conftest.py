import pytest

from tests.robot.support import write_site


@pytest.fixture(scope="session")
def site_folder(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))
