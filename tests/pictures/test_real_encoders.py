"""Two pretrained encoders, which these tests download."""

import math

import numpy as np
import pytest
import torch
import transformers

from benchmarks.painting import make_picture_bundle, saved, scenery
from tests.pictures.steps import SHOWING, scores, with_features, with_panorama
from tests.pictures.support import turned
from tests.servers import serving
from vlnse.pictures.extraction import extract_features
from vlnse.pictures.projection import cut_panorama
from vlnse.pictures.torch_encoder import load_processor
from vlnse.world.features import open_features
from vlnse_client import Client


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_served_pictures_score_as_their_written_features_do(name, tmp_path):
    photo = scenery(2048, 1024)
    (tmp_path / "flat").mkdir()
    photo.save(tmp_path / "flat/hall.png")
    spec = extract_features(tmp_path, name, tmp_path / "views.hdf5").encoder
    views = open_features(tmp_path / "views.hdf5").panorama("flat", "hall")

    pixels = load_processor(name)(list(cut_panorama(photo, 0.0, SHOWING[:2])), return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name)(**pixels).pooler_output.flatten(1)
    np.testing.assert_allclose(views[SHOWING[:2]], theirs, atol=1e-3)

    bundle = make_picture_bundle(tmp_path / "bundle", spec)
    with serving(bundle) as server, Client(server.address) as client:
        expected = scores(client, with_features(views), with_features(views))
        camera_turned = with_panorama(saved(turned(photo, 301)), 301 / 2048 * math.tau)
        found = scores(client, with_panorama(tmp_path / "flat/hall.png"), camera_turned)
        undeclared = scores(client, with_panorama(tmp_path / "flat/hall.png", 1.0))
    print(f"{name}: scores differ by {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(undeclared - expected[0]).max() > 1e-2
