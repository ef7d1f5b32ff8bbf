import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference():
    """The folder of real R2R files and recorded scores, which cannot be shipped with the project."""
    folder = os.environ.get("VLNSE_REFERENCE_DATA")
    if not folder:
        pytest.skip("VLNSE_REFERENCE_DATA does not name a folder of reference data")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLNSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
