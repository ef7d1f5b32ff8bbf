"""What the server, `vlnse.load` and `vlnse eval` say of a bundle's confidence."""

import shutil

import numpy as np
import pytest

import vlnse
from tests.commands import run
from tests.servers import serving
from tests.serving.episodes import make_script, play, point, reload
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse.ensemble.confidence import INPUTS, Calibration
from vlnse.evaluation import local
from vlnse.evaluation.remote import RemoteEnsemble
from vlnse_client import Client, Observation

WALKING, STOPPING = 0.6, 0.8


@pytest.fixture(scope="module")
def calibrated(new_bundle, tmp_path_factory):
    """It has one confidence for moves and one for stops, and may move twice."""
    path = shutil.copytree(new_bundle, tmp_path_factory.mktemp("calibrated") / "sure.bundle")
    spec = read_manifest(path).ensemble
    (path / MANIFEST).unlink()
    walking, stopping = ([0.0] * INPUTS + [np.log(each / (1 - each))] for each in (WALKING, STOPPING))
    changes = {
        "calibration": Calibration(walking=walking, stopping=stopping),
        "members": [each.model_copy(update={"max_moves": 2}) for each in spec.members],
    }
    write_manifest(path, spec.model_copy(update=changes), {})
    return path


@pytest.fixture(scope="module")
def server(calibrated):
    with serving(calibrated) as running:
        yield running


@pytest.mark.parametrize("in_process", [False, True])
def test_a_stop_that_the_limit_forces_has_no_confidence(calibrated, client, in_process):
    found = set()
    for seed in range(10):
        script = make_script(seed, steps=4)
        script.observations.append(Observation(0.0, 0.0, []))
        for each in play(vlnse.load(calibrated) if in_process else client, script):
            would_move = each.scores.argmax() < len(each.options)
            assert each.confidence == pytest.approx(WALKING * (not each.stop) if would_move else STOPPING)
            found.add((each.stop_reason, bool(would_move)))
    assert found >= {(None, True), ("move_limit", True), ("move_limit", False)}


@pytest.mark.parametrize("no_revisit", [False, True])
def test_no_evaluated_walk_ends_with_the_confidence_of_going_on(calibrated, server, world, no_revisit):
    inputs = vlnse.open_split(world.data, "val_unseen:a"), vlnse.open_features(world.features)
    stopped = {}
    here = local.evaluate(
        vlnse.load(calibrated).loaded.ensemble,
        *inputs,
        no_revisit=no_revisit,
        on_step=lambda row, outcome: stopped.update({row: outcome.decide(2).stop}),
    )
    expected = [STOPPING * stopped[row] for row in sorted(stopped)]
    assert 0 in expected and here.confidences == pytest.approx(expected)
    remote = RemoteEnsemble(server.address).evaluate(*inputs, 8, no_revisit, int)
    assert remote.confidences == pytest.approx(expected)


def test_describe_and_the_log_say_whether_it_is_calibrated(calibrated, bundle, tmp_path):
    with serving(point(tmp_path / "live", calibrated)) as server, Client(server.address) as client:
        assert server.events("ready")[0]["calibrated"] is client.describe().calibrated is True
        assert "calibrated True" in " ".join(run("vlnse-client", "describe", server.address).stdout.split())
        point(tmp_path / "live", bundle)
        assert reload(server)["calibrated"] is client.describe().calibrated is False
    assert [vlnse.load(each).describe().calibrated for each in (calibrated, bundle)] == [True, False]
