"""Several bundles with picture encoders on one server."""

import asyncio
import gc

import numpy as np

from benchmarks.painting import make_picture_bundle
from tests.pictures.support import write_encoder
from tests.serving.episodes import point
from vlnse.bundle.manifest import read_manifest
from vlnse.pictures.spec import sample_views
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.protocol.limits import Limits
from vlnse.protocol.sources import Encoders
from vlnse_server.bundles import BundleFolder, Bundles
from vlnse_server.metrics import Metrics


def test_identical_encoders_are_loaded_and_counted_once(picture_bundle, encoder, tmp_path):
    other = load_encoder(str(write_encoder(tmp_path / "other encoder", seed=1)))
    (folder := tmp_path / "models").mkdir()
    point(folder / "office.bundle", picture_bundle)
    encoders = Encoders()
    bundles = Bundles(BundleFolder(folder, "cpu", encoders).sources, Limits(), Metrics(by_model=True))

    def add(name, spec):
        """The bytes that it costs beyond its members."""
        make_picture_bundle(bundle := folder / f"{name}.bundle", spec, archs=["prevalent"])
        before = bundles.episode_budget + bundles.request_budget
        asyncio.run(bundles.reload(0))
        cost, files = bundles.current[name].cost, read_manifest(bundle).files
        members = sum(each.bytes for name, each in files.items() if not name.startswith("encoder/"))
        return before - bundles.episode_budget - bundles.request_budget - members - cost.overhead_bytes

    assert add("depot", encoder.spec) == 0
    assert add("shop", other.spec) == sum(bundles.current["shop"].cost.contents.encoders.values()) > 0
    office, depot, shop = (bundles.current[name].loaded.encoder for name in ("office", "depot", "shop"))
    pixels = np.stack([office.spec.preprocessing.prepare(*sample_views(1))])
    assert office is depot and not np.allclose(office.encode(pixels), shop.encode(pixels))

    (folder / "shop.bundle").rename(tmp_path / "gone")
    asyncio.run(bundles.reload(0))
    del shop
    gc.collect()
    assert list(encoders.values()) == [office]
