import json
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble
from tests.members import make_member, sharp_member
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse.bundle.scripts import random_observation, typical_scripts, varied_scripts
from vlnse.bundle.self_check import load_self_check, play, record, save_self_check, step_errors, worst_errors
from vlnse.members.snapshot import snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse_export import precision
from vlnse_export.bundling import Options, export_members


@pytest.fixture(scope="module")
def members():
    return [sharp_member(arch) for arch in ("prevalent", "oscar", "past-action", "envdrop")]


@pytest.fixture(scope="module")
def int8(members, tmp_path_factory):
    export_members(
        members, "sum", folder := tmp_path_factory.mktemp("int8") / "bundle", {}, Options("int8", 0.9)
    )
    return folder


def test_int8_is_close_to_fp32_and_the_same_in_any_batch(members, int8):
    ours = load_bundle(int8).ensemble
    scripts = [*typical_scripts(ours.spec)[:12], *varied_scripts(ours.spec)]
    together = list(chain(*play(ours, scripts)))
    *quantised, envdrop = step_errors(ours, scripts, record(torch_ensemble(members), scripts), False)
    assert all(1e-3 < error < 0.5 for error in quantised) and envdrop < 1e-4
    alone = [scores for script in scripts for scores in play(ours, [script])[0]]
    *quantised, envdrop = worst_errors(together, alone)
    assert quantised == [0, 0, 0] and envdrop < 1e-4


@pytest.mark.parametrize("factor", [0, 1e4, np.nan])
def test_one_robots_input_does_not_move_anothers_int8_scores(int8, factor):
    ours, random = load_bundle(int8).ensemble, np.random.default_rng(0)
    states = ours.start([ours.tokenize(text, False) for text in ("walk past the sofa", "stop")])
    other, own = (random_observation(random, 32, count, True) for count in (9, 2))
    outcomes = ours.step(states, [replace(other, features=other.features * factor), own])
    assert outcomes[0].finite == np.isfinite(factor)
    np.testing.assert_allclose(
        outcomes[1].member_scores, ours.step(states[1:], [own])[0].member_scores, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_pair_of_integer_products_can_saturate(seed):
    random = np.random.default_rng(seed)
    weight = (random.standard_t(3, (50, 33)) + random.choice([-9, 0, 9], (50, 1))).astype(np.float32)
    weight[0], weight[1] = 0, -1
    integers, scales = precision.integer_weights(weight)
    pairs = np.stack([integers[:-1], integers[1:]]).astype(int)
    assert 255 * pairs.clip(min=0).sum(0).max() <= 32767 and 255 * pairs.clip(max=0).sum(0).min() >= -32768
    assert (np.abs(integers.T * scales[:, None] - weight) <= 0.5001 * scales[:, None]).all()


def test_export_refuses_int8_that_depends_on_the_batch(members, tmp_path, monkeypatch):
    add = precision._Rewriter.add

    def one_scale(self, operator, *inputs, **settings):
        return add(self, operator, *inputs[: 1 if operator == "ReduceMax" else None], **settings)

    monkeypatch.setattr(precision._Rewriter, "add", one_scale)
    with pytest.raises(InputError, match="changes with its batch"):
        export_members(members[:1], "sum", tmp_path / "bundle", {}, Options("int8", 0))


def test_fp16_halves_the_layers_and_loading_still_checks_the_scores(tmp_path):
    member, bundle = make_member(hidden=256), tmp_path / "half"
    full = export_members([member], "sum", tmp_path / "full", {})
    half = export_members([member], "sum", bundle, {}, Options("fp16"))
    assert half.nbytes < 0.6 * full.nbytes and half.provenance["agreement"]["decisions"] > 500
    assert load_bundle(bundle).manifest.precision == "fp16"

    script, scores = load_self_check(bundle / "episode.npz")
    save_self_check(
        bundle / "episode.npz", script, [each._replace(scores=each.scores + 0.02) for each in scores]
    )
    (bundle / MANIFEST).unlink()
    write_manifest(bundle, half.ensemble, half.provenance, "fp16")
    with pytest.raises(InputError, match="misses the scores recorded"):
        load_bundle(bundle)


def test_int8_is_for_cpus(int8):
    with pytest.raises(InputError, match="only on a CPU"):
        load_bundle(int8, "cuda")


def test_export_measures_agreement_on_the_users_episodes(world, trained_run, tmp_path):
    ensemble = write_ensemble(tmp_path, str(snapshots_of(trained_run)[0]))  # still unsure of itself
    episodes = "--data", world.data, "--features", world.features, "--split", "val_unseen"
    export, bundle = ("vlnse-export", "--ensemble", ensemble, "--precision", "int8"), tmp_path / "best.bundle"
    assert "all of --data, --features and --split" in refusal(*export, *episodes[:2])
    assert "val_unseen episodes agree" in run(*export, *episodes, "--min-agreement", 0.9).stdout
    stored = (bundle / MANIFEST).read_text()
    agreement = json.loads(stored)["provenance"]["agreement"]
    assert read_manifest(bundle).precision == "int8" and 0.9 < agreement["same"] / agreement["decisions"] < 1
    assert agreement["success"]["exported"] == run_json("vlnse", "eval", "--bundle", bundle, *episodes)["sr"]

    assert "--min-agreement is 1" in refusal(*export, *episodes, "--min-agreement", 1)
    assert (bundle / MANIFEST).read_text() == stored


@pytest.mark.parametrize("arch", ["duet", "hamt"])
@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.1), ("fp16", 0.005)])
def test_members_that_read_every_view_take_the_other_precisions(arch, kind, limit, tmp_path):
    """Export itself refuses int8 scores that change with their batch."""
    manifest = export_members([make_member(arch)], "sum", tmp_path / "bundle", {}, Options(kind, 0.9))
    assert 1e-5 < manifest.provenance["largest_error"] < limit
    assert load_bundle(tmp_path / "bundle").id == manifest.id
