import base64

import numpy as np
import pytest

from vlnse.base.errors import InputError
from vlnse.members.loading import shared_features
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import check_features, open_features, write_tsv

KINDS = {
    "normal": lambda values: values,
    "rectified": lambda values: np.maximum(values, 0),
    "sparse": lambda values: values * (np.abs(values) > 1.5),
    "small": lambda values: values / 300,
    "probabilities": lambda values: np.exp(6 * values) / np.exp(6 * values).sum(-1, keepdims=True),
}


def panoramas(seed, kind="normal"):
    return KINDS[kind](np.random.default_rng(seed).standard_normal((4, 36, 32)))


def opened(folder, scan, values):
    write_tsv(folder / f"{scan}.tsv", [(scan, str(number), views) for number, views in enumerate(values)])
    return open_features(folder / f"{scan}.tsv")


def as_released(identity):
    return FeatureIdentity(**identity.model_dump(exclude={"scale"}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recorded", [lambda identity: identity, as_released])
def test_only_values_far_off_are_refused(tmp_path, kind, recorded):
    trained = recorded(opened(tmp_path, "house", panoramas(0, kind)).identity)
    elsewhere = panoramas(1, kind).astype(np.float32)
    for lighting in (0, 1e-4, 0.3, 1, 4):
        assert trained.scale_fault(lighting * elsewhere[0]) is None
    for factor in (255, 1e6, 1e30):
        assert "were trained on about" in trained.scale_fault(factor * elsewhere[0])
    for factor, fits in [(1e-6, False), (1 / 255, False), (0.4, True), (3, True), (255, False)]:
        assert (trained.scale_conflict(opened(tmp_path, "lab", factor * elsewhere).identity) is None) == fits


def test_a_file_with_one_viewpoint_off_scale_is_refused_before_a_run(tmp_path):
    values = panoramas(0)
    trained = opened(tmp_path, "house", values).identity
    assert trained.scale.typical == pytest.approx(1, rel=0.05)
    values[2] *= 255
    with pytest.raises(InputError, match="not on the scale of the members' view features"):
        check_features(trained, opened(tmp_path, "house", values))


def test_members_share_a_scale_or_are_refused(tmp_path):
    ours = opened(tmp_path, "house", panoramas(0)).identity
    assert shared_features([("old", as_released(ours)), ("new", ours)]).scale == ours.scale
    with pytest.raises(InputError, match="disagree on their view features"):
        shared_features([("a", ours), ("b", opened(tmp_path, "lab", 255 * panoramas(1)).identity)])


def test_checkpoints_that_record_nothing_refuse_what_no_encoder_gives():
    views = np.abs(panoramas(0)[0]).astype(np.float32)
    published, unknown = FeatureIdentity(width=32, name="places365"), FeatureIdentity(width=32)
    assert published.scale_fault(4 * views) is unknown.scale_fault(255 * views) is None
    assert published.scale_fault(255 * views) and unknown.scale_fault(1e6 * views)


@pytest.mark.parametrize("kind", ["normal", "rectified", "sparse", "small"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("computed_in", ["float32", "float64"])
def test_a_tsv_of_another_number_type_is_named(tmp_path, kind, dtype, computed_in):
    encoded = base64.b64encode(panoramas(0, kind)[0].astype(computed_in).astype(dtype).tobytes())
    (tmp_path / "views.tsv").write_bytes(b"lab\tdoor\t640\t480\t60\t" + encoded + b"\n")
    with pytest.raises(InputError, match=f"{dtype} values, 32 a view"):
        open_features(tmp_path / "views.tsv")


@pytest.mark.parametrize("kind", KINDS)
def test_float32_that_was_computed_in_half_precision_is_read(tmp_path, kind):
    for seed in range(5):
        values = panoramas(seed, kind).astype(np.float32)
        bfloat16 = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        for rounded in (values.astype(np.float16), bfloat16):
            assert np.array_equal(opened(tmp_path, "lab", rounded).panorama("lab", "0"), rounded[0])


@pytest.mark.parametrize("nonzero", [0, 20])
def test_float32_with_negative_zeros_is_read(tmp_path, nonzero):
    """A mask leaves them, in a blank first panorama or among a few values of very different sizes."""
    values = np.abs(panoramas(0)).astype(np.float32)
    values[0] = -0.0
    values[0, :nonzero, 1] = np.logspace(-6, 0, nonzero)
    write_tsv(tmp_path / "views.tsv", [("lab", str(place), views) for place, views in enumerate(values)])
    np.testing.assert_array_equal(open_features(tmp_path / "views.tsv").panorama("lab", "0"), values[0])
