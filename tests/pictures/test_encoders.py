"""Encoders against transformers' own route, and their way into a bundle."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.painting import make_picture_bundle, scenery
from tests.core.authors import write_ensemble
from tests.members import make_member
from tests.pictures.support import write_encoder
from vlnse.base.errors import InputError
from vlnse.bundle.encoder import SELF_CHECK, bundled_encoder, open_encoder
from vlnse.bundle.manifest import read_manifest
from vlnse.members.member import Member
from vlnse.members.snapshot import save_snapshot
from vlnse.pictures.spec import sample_views
from vlnse.pictures.torch_encoder import TorchEncoder, load_encoder, load_processor
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_export.bundling import Options, export_ensemble, export_members

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SIZES | {"image_size": 32, "patch_size": 16}
SQUARE = {"height": 32, "width": 32}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    return model, {"size": 40, "crop_pct": 0.875}, "ConvNext", lambda x: model.resnet(x).pooler_output


def vit():
    """A classifier has no pooler, so AutoModel would make one up."""
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    return model, {"size": SQUARE}, "ViT", lambda x: model.vit(x).last_hidden_state[:, 0]


def clip():
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES, vision_config=VISION))
    return model, {"size": 37, "crop_size": SQUARE}, "CLIP", lambda x: model.vision_model(x).pooler_output


@pytest.mark.parametrize("family", [resnet, vit, clip])
def test_features_equal_those_of_transformers_own_processor_and_model(family, tmp_path):
    model, settings, processor_name, expected_of = family()
    model.eval().save_pretrained(tmp_path)
    settings["image_processor_type"] = f"{processor_name}ImageProcessor"
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    encoder, processor = load_encoder(str(tmp_path)), load_processor(str(tmp_path))
    for size in [(640, 480), (333, 517), (1280, 720), (21, 20)]:
        picture = scenery(*size)
        with torch.no_grad():
            expected = expected_of(processor(picture, return_tensors="pt")["pixel_values"]).flatten(1)
        found = encoder.encode(np.stack([encoder.spec.preprocessing.prepare(picture)]))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert load_encoder(str(tmp_path)).spec == encoder.spec
    make_picture_bundle(tmp_path / "bundle", encoder.spec, ["envdrop"])


def test_unusable_encoders_are_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot load the encoder"):
        load_encoder(str(tmp_path))
    weights = load_file(write_encoder(tmp_path) / "model.safetensors")
    del weights["embedder.embedder.convolution.weight"]
    save_file(weights, tmp_path / "fewer")
    (tmp_path / "fewer").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lacks the weights embedder"):
        load_encoder(str(tmp_path))


def test_export_finds_a_moved_encoder_and_takes_no_other(tmp_path):
    spec = load_encoder(str(write_encoder(tmp_path / "first"))).spec
    member = make_member("envdrop")
    features = FeatureIdentity(width=32, encoder=spec.model_dump(mode="json"))
    save_snapshot(tmp_path / "a.safetensors", Member("a", member.policy, member.tokenizer, features))
    ensemble, out = write_ensemble(tmp_path, "a.safetensors"), tmp_path / "bundle"
    moved = (tmp_path / "first").rename(tmp_path / "moved")

    with pytest.raises(InputError, match="Say where it is now with --encoder"):
        export_ensemble(ensemble, out)
    write_encoder(tmp_path / "first", seed=1)
    with pytest.raises(InputError, match="other weights"):
        export_ensemble(ensemble, out)
    assert not out.exists()
    assert bundled_encoder(export_ensemble(ensemble, out, Options(encoder=str(moved)))) == spec
    assert bundled_encoder(export_ensemble(ensemble, out, Options(encoder=False))) is None
    with pytest.raises(InputError, match="do not record a picture encoder"):
        export_members([member], "sum", out, {}, Options(encoder=str(moved)))


def test_an_encoder_that_differs_from_torch_is_not_exported(encoder, tmp_path, monkeypatch):
    sound = TorchEncoder.encode
    monkeypatch.setattr(TorchEncoder, "encode", lambda self, pixels: sound(self, pixels) + 1e-3)
    with pytest.raises(InputError, match="encoder differs from torch"):
        make_picture_bundle(tmp_path / "bundle", encoder.spec)
    assert not list(tmp_path.iterdir())


def test_an_encoder_that_misses_its_recording_is_not_served(picture_bundle, tmp_path):
    bundle = shutil.copytree(picture_bundle, tmp_path / "bundle")
    manifest, recorded = read_manifest(bundle), dict(np.load(bundle / SELF_CHECK))
    assert SELF_CHECK in manifest.files and open_encoder(bundle, manifest, "cpu")
    np.savez(bundle / SELF_CHECK, pixels=recorded["pixels"], features=recorded["features"] + 1e-3)
    with pytest.raises(InputError, match="misses the features recorded"):
        open_encoder(bundle, manifest, "cpu")


def test_a_gpus_fixed_batches_give_the_same_features(picture_bundle, monkeypatch):
    ours, sizes = open_encoder(picture_bundle, read_manifest(picture_bundle), "cpu"), []
    pixels = np.stack([ours.spec.preprocessing.prepare(view) for view in sample_views(6)])
    expected, run = ours.encode(pixels), ours._session.run
    ours.fixed_batch = 4
    monkeypatch.setattr(
        ours._session, "run", lambda _, fed: sizes.append(len(fed["pixels"])) or run(None, fed)
    )
    assert ours.error(pixels, expected) < 1e-4 and sizes == [4, 4]
