"""Photographing a waypoint again does not make the encoder another one."""

from dataclasses import replace

import numpy as np

from benchmarks.painting import scenery
from tests.commands import run_json
from tests.members import make_member
from tests.pictures.support import write_encoder
from tests.servers import serving
from tests.serving.episodes import start_on
from vlnse.pictures.extraction import extract_features
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import open_features
from vlnse_client import Candidate, Client, Observation
from vlnse_export.bundling import export_members


def test_replay_and_failover_cross_a_new_photo_but_not_a_new_encoder(tmp_path):
    (scan := tmp_path / "photos" / "flat").mkdir(parents=True)
    encoders = [str(write_encoder(tmp_path / f"encoder {seed}", seed)) for seed in (0, 1)]

    def photograph(name, seed, encoder):
        scenery(256, 128, seed=seed).save(scan / "hall.png")
        extract_features(scan.parent, encoder, tmp_path / f"{name}.hdf5")
        return open_features(tmp_path / f"{name}.hdf5")

    before, after = (photograph("views", seed, encoders[0]) for seed in (0, 1))
    assert before.identity.probes != after.identity.probes
    assert before.identity.conflict(photograph("foreign", 0, encoders[1]).identity)
    for name, views in (("before", before), ("after", after)):
        export_members([replace(make_member(), features=views.identity)], "sum", tmp_path / name, {})

    seen = Observation(0.0, 0.0, [Candidate("door", 0.0, 0.0, before.panorama("flat", "hall")[12])])
    with (
        serving(tmp_path / "before", "--record", tmp_path / "kept", "--drain-seconds", 0) as old,
        serving(tmp_path / "after") as new,
        Client([old.address, new.address], retries=2) as client,
    ):
        episode = start_on(old, client, "pass the sofa")
        first = episode.step(seen)
        old.process.terminate()
        old.process.wait(60)
        assert episode.step(seen).bundle != first.bundle
    assert run_json("vlnse", "replay", tmp_path / "kept", "--bundle", tmp_path / "after")["agreement"] == 1


def test_without_a_record_of_the_encoder_most_viewpoints_decide():
    probes = np.random.default_rng(0).normal(size=(2, 5, 8))

    def identity(changed, blank=0):
        rows = np.concatenate([probes[1, :changed], probes[0, changed:], np.zeros((blank, 8))])
        return FeatureIdentity(width=32, probes={f"scan{n}_a": row for n, row in enumerate(rows.tolist())})

    assert [bool(identity(0).conflict(identity(n))) for n in range(6)] == [False] * 3 + [True] * 3
    assert identity(0, blank=9).conflict(identity(5, blank=9))  # blank views are alike under any encoder
