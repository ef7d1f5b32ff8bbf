"""Picture encoders in int8: their arithmetic, their checks, and the one function in both commands."""

import json

import h5py
import numpy as np
import pytest
import torch
import transformers

import vlnse
from benchmarks.painting import saved, scenery
from tests.commands import refusal, run
from tests.members import make_member
from tests.pictures.support import write_encoder
from vlnse.base.errors import InputError
from vlnse.bundle.encoder import GRAPH, OnnxEncoder, cosines, open_encoder
from vlnse.bundle.manifest import read_manifest
from vlnse.members.member import Member
from vlnse.pictures.extraction import extract_features
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.protocol.limits import Limits
from vlnse.protocol.pictures import Pictures
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_client import Candidate, Observation
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import fill_observation
from vlnse_export import encoder as exports
from vlnse_export.bundling import Options, export_members


def resnet():
    """With strided, padded and pointwise convolutions."""
    return transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 128], depths=[1, 1])
    )


def vit():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=4))


def written(folder, family):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return load_encoder(str(write_encoder(folder, model=family(), shortest_edge=16)))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("encoder"), resnet)


def export(encoder, out):
    member = make_member("prevalent", width=encoder.spec.width)
    features = FeatureIdentity(width=encoder.spec.width, encoder=encoder.spec.model_dump(mode="json"))
    return export_members(
        [Member(**vars(member) | {"features": features})], "sum", out, {}, Options("int8", 0)
    )


@pytest.fixture(scope="module")
def bundle(encoder, tmp_path_factory):
    export(encoder, out := tmp_path_factory.mktemp("int8") / "bundle")
    return out


@pytest.mark.parametrize(("family", "layers"), [(resnet, 8), (vit, 12)])
def test_every_wide_layer_is_rounded_and_no_picture_is_clipped(family, layers, tmp_path):
    encoder = written(tmp_path / "model", family)
    exports.export_int8_encoder(encoder, tmp_path)
    assert (tmp_path / GRAPH).read_bytes().count(b'"\x14MatMulIntegerToFloat') >= layers
    noise = np.random.default_rng(0).integers(2, size=(3, 16, 16, 3), dtype=np.uint8) * 255
    pixels = np.concatenate([noise, noise // 255, noise | 255])  # far from the made-up views
    found, expected = OnnxEncoder(tmp_path, encoder.spec, "cpu").encode(pixels), encoder.encode(pixels)
    assert cosines(found, expected).min() > 0.999
    assert cosines(found[:3] - found[0], expected[:3] - expected[0])[1:].min() > 0.98  # what tells them apart


def test_features_and_a_bundle_compute_the_same_and_the_file_says_how(encoder, bundle, tmp_path):
    (ring := tmp_path / "photos" / "lab" / "door").mkdir(parents=True)
    for number in range(12):
        scenery(64 + number, 48).save(ring / f"{number:02}.png")
        (ring / f"{number:02}.json").write_text(json.dumps({"heading": number * np.pi / 6}))
    out = tmp_path / "views.hdf5"
    command = ["features", tmp_path / "photos", "--encoder", encoder.spec.source, "--out", out]
    assert "cosine of 0.99" in run("vlnse", *command, "--precision", "int8").stderr
    with h5py.File(out) as file:
        stored, precision = file["lab_door"][12], file["lab_door"].attrs["precision"]
    seen = Observation(0.0, 0.0, [Candidate("a", 0.0, 0.0, picture=ring / "00.png")])
    with vlnse.load(bundle) as local:
        np.testing.assert_array_equal(local.episode("go on").step(seen).features[0], stored)
    assert (precision, read_manifest(bundle).version) == ("int8", 3)

    assert extract_features(tmp_path / "photos", encoder.spec.source, out).encoded == 1
    with h5py.File(out) as file:
        assert file["lab_door"].attrs["precision"] == "fp32" and (file["lab_door"][12] != stored).any()
    assert "--precision int8" in refusal("vlnse-export", "--ensemble", "x.json", "--pictures", tmp_path)


def test_an_encoder_that_rounds_badly_stays_in_fp32(encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("vlnse_export.int8.LEVELS", 2)
    manifest = export(encoder, tmp_path / "bundle")
    assert "stays in fp32" in capsys.readouterr().err and "encoder_cosine" not in manifest.provenance
    assert not open_encoder(tmp_path / "bundle", manifest, "cpu").is_int8


def test_loading_notices_an_encoder_that_computes_something_else(bundle, monkeypatch):
    sound = OnnxEncoder.encode
    monkeypatch.setattr(OnnxEncoder, "encode", lambda self, pixels: sound(self, pixels)[:, ::-1])
    with pytest.raises(InputError, match="misses the features"):
        open_encoder(bundle, read_manifest(bundle), "cpu")


def test_a_picture_that_two_candidates_share_is_encoded_once(bundle):
    one, other = (saved(scenery(width, 48), "PNG") for width in (64, 70))
    candidates = [Candidate(str(n), 0.1 * n, 0.0, picture=each) for n, each in enumerate([one, other, one])]
    fill_observation(seen := wire.Observation(), Observation(0.0, 0.0, candidates))
    pictures = Pictures(seen, vlnse.load(bundle).loaded, Limits())
    features = [each.features for each in pictures.encoded(pictures.encode()).candidates]
    assert len(pictures.sent) == 2 and features[0] == features[2] != features[1]
