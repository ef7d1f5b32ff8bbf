"""Declared parts in the simulator: training, the search and evaluation."""

import pytest

import vlnse
from tests.parts.support import architectures, with_parts
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.evaluation.remote import RemoteEnsemble
from vlnse_export.bundling import export_ensemble

BRIEF = {"train_split": "val_seen", "val_split": "val_unseen:a", "batch": 4, "iterations": 6, "periods": 3}


@pytest.fixture(scope="module", autouse=True)
def named():
    with architectures():
        yield


@pytest.fixture(scope="module")
def views(world):
    return vlnse.open_features(world.features)


@pytest.fixture(scope="module")
def split(world):
    return vlnse.open_split(world.data, "val_unseen:b")


def train(world, features, out, **settings):
    return vlnse.train(world.data, features, out, arch="sign-reader", preset="tiny", **BRIEF, **settings)


@pytest.fixture(scope="module")
def found(world, views, split, tmp_path_factory):
    """An ensemble file beside its run, and the search's summary."""
    folder = tmp_path_factory.mktemp("signs")
    train(world, with_parts(views), folder / "run")
    path = folder / "best.json"
    return path, vlnse.find_ensemble(folder / "run", split, with_parts(views), path, min_size=2)


def test_the_search_and_evaluation_here_and_through_a_server_walk_alike(found, views, split, tmp_path):
    path, summary = found
    walked = vlnse.evaluate(path, split, with_parts(views))
    assert walked.metrics() == pytest.approx(summary["metrics"])
    assert walked.walks != vlnse.evaluate(path, split, with_parts(views, "other values")).walks
    export_ensemble(path, tmp_path / "bundle")
    with serving(tmp_path / "bundle") as server:
        served = RemoteEnsemble(server.address).evaluate(
            split, with_parts(views), 4, False, lambda count: None
        )
    assert served.walks == walked.walks


def test_a_simulator_without_the_parts_is_told_which_is_missing(found, views, split, tmp_path):
    with pytest.raises(InputError, match="part 'signs', which is missing"):
        vlnse.evaluate(found[0], split, views)
    with pytest.raises(InputError, match="part 'signs', which is missing"):
        vlnse.find_ensemble(found[0], split, views, tmp_path / "best.json")


def test_a_run_does_not_resume_with_other_parts(found, world, views):
    with pytest.raises(InputError, match="features"):
        train(world, with_parts(views, "other values"), found[0].with_name("run"))


def test_parts_are_not_silently_left_unturned(world, views, tmp_path):
    with pytest.raises(InputError, match="symmetry=false"):
        train(world, with_parts(views), tmp_path, symmetry=True)
