"""A part as large as a ring of depth pictures, alone and beside a photo."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.painting import saved, scenery
from tests.members import make_member
from tests.parts.support import architectures
from tests.pictures.support import write_encoder
from tests.servers import serving
from tests.serving.episodes import port_of
from vlnse.ensemble.parts import PartSpec
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_client import Client
from vlnse_client.load.traffic import synthetic_walk
from vlnse_export.bundling import export_members

SHAPE = (20, 256, 256)  # past the 4 MB that gRPC lets a client receive by default


def test_it_goes_in_pieces_with_a_photo_is_charged_and_survives_a_failover(tmp_path):
    encoder = load_encoder(str(write_encoder(tmp_path / "encoder"))).spec
    with architectures():
        member = make_member("ranging-duet", width=encoder.width)
    member.policy.reads_parts = {"ranges": PartSpec(shape=SHAPE)}
    features = FeatureIdentity(width=encoder.width, encoder=encoder.model_dump(mode="json"))
    export_members([replace(member, features=features)], "sum", bundle := tmp_path / "bundle", {})
    with serving(bundle) as first, Client(first.address) as client, client.episode("go on") as episode:
        one, two, three = (
            replace(seen, parts={"ranges": np.full(SHAPE, nearest), "unread": np.ones(9)})
            for seen, nearest in zip(synthetic_walk(client.describe(), 3), (1.5, 2.5, 3.5), strict=False)
        )
        two = replace(two, panorama=None, panorama_picture=saved(scenery(128, 64), "PNG"), panorama_heading=0)
        decisions = [episode.step(one), episode.step(two)]
        assert first.metrics()["vlnse_episode_memory_bytes"] > 2 * 4 * np.prod(SHAPE)
        first.stop()
        with serving(bundle, "--port", port_of(first.address)):
            decisions.append(episode.step(three, timeout=60))
    assert [each.outputs["clearance"].values for each in decisions] == pytest.approx([1.5, 2.5, 3.5])
