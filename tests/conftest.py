import os
from pathlib import Path

import pytest

# Tests run side by side, where torch's threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    """Most tests name no device, and expect a CPU's exact repeats. Only `-m gpu` gets to see the GPUs."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep tests that share a costly fixture in one process: those of a file, and all that read the demo."""
    with_demo = {item.path for item in items if "demo" in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("demo" if item.path in with_demo else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a GPU, and `make test-gpu`")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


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


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Generated houses: `.data` and `.features`."""
    from vlnse.demo.houses import write_world

    return write_world(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """One run of `vlnse demo`, whose files many tests read: its JSON, and its folder under "folder"."""
    from tests.commands import run_json

    return run_json("vlnse", "demo", "--out", tmp_path_factory.mktemp("demo") / "the démo")


@pytest.fixture(scope="session")
def trained_run(demo):
    """A tiny PREVALENT run on the same houses as `world`. Read it only."""
    return Path(demo["folder"]) / "run"
