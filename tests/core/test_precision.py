import json
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import chain

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from torch import nn

from examples.bag_of_words import BagOfWords
from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble
from tests.members import WORDS, make_member, sharp_member
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse.bundle.scripts import random_observation, random_walk, typical_scripts, varied_scripts
from vlnse.bundle.self_check import (
    Script,
    load_self_check,
    play,
    record,
    save_self_check,
    step_errors,
    worst_errors,
)
from vlnse.members.snapshot import snapshots_of
from vlnse.models.policy import PolicyConfig
from vlnse.runtimes import onnx_backend, shared_weights
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.splits import load_split
from vlnse_export import attention, quantisation, sensitivity, verification
from vlnse_export.bundling import Options, export_ensemble, export_members
from vlnse_export.layer_inputs import sample_inputs
from vlnse_export.rewriting import Rewriter
from vlnse_export.trial import SplitTrial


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
    assert all(1e-3 < error < 0.1 for error in quantised) and envdrop < 1e-4
    alone = [scores for script in scripts for scores in play(ours, [script])[0]]
    *quantised, envdrop = worst_errors(together, alone)
    assert quantised == [0, 0, 0] and envdrop < 1e-4


@pytest.mark.parametrize("arch", ["prevalent", "oscar", "past-action", "duet", "hamt"])
def test_fused_attention_gives_the_same_bits_in_any_batch(arch, tmp_path, monkeypatch):
    """Texts and candidates of every length lie on both sides of the widths to which keys are padded."""
    monkeypatch.setattr(verification, "typical_scripts", varied_scripts)  # agreement is not at issue
    member = make_member(arch, hidden=128, layers=2, max_tokens=300)
    manifest = export_members([member], "sum", tmp_path / "bundle", {}, Options("int8", 0))
    assert manifest.provenance["largest_error"] < 0.05
    ours, random = load_bundle(tmp_path / "bundle").ensemble, np.random.default_rng(0)
    scripts = [
        Script("go " * words, random_walk(random, 32, random.integers(0, 36, 12).tolist(), True))
        for words in (*random.integers(1, 70, 10), 250, 290)
    ]
    alone = [scores for script in scripts for scores in play(ours, [script])[0]]
    assert worst_errors(list(chain(*play(ours, scripts))), alone) == [0]
    assert {"Scan", "Softmax"} <= {
        node.op_type
        for name in ("encode", "step")
        for node in onnx.load(tmp_path / f"bundle/member-0/{name}.onnx").graph.node
    }


def test_fused_attention_leaves_each_words_score_in_its_place(members, int8):
    random = np.random.default_rng(0)
    seen = [random_observation(random, 32, count, True) for count in (2, 20)]
    ours, exact = (
        each.step(each.start([each.tokenize(text, False) for text in (WORDS, "turn left")]), seen)
        for each in (load_bundle(int8).ensemble, torch_ensemble(members))
    )
    for own, theirs in zip(ours, exact, strict=True):
        for found, expected in zip(own.word_scores[:3], theirs.word_scores, strict=False):
            np.testing.assert_allclose(found, expected, atol=0.2 * expected[np.isfinite(expected)].std())


def test_an_int8_step_takes_the_kv_cache_without_a_copy(int8):
    ours = load_bundle(int8).ensemble
    states = ours.start([ours.tokenize(text, False) for text in ("walk past the sofa", "stop")])
    for place, runtime in enumerate(ours.runtimes[:3]):
        kept = [state.handles[place].memory for state in states]
        batch = runtime.memories.gather(kept)
        for name in ("keys.0", "values.0", "keys.1", "values.1"):
            assert list(map(id, batch[name])) == [id(each.arrays[name]) for each in kept]


def test_int8_graphs_give_the_same_scores_from_the_weights_that_workers_share(int8, tmp_path, monkeypatch):
    own = load_bundle(int8).ensemble
    monkeypatch.setattr(shared_weights, "_folder", tmp_path)
    shared, scripts = load_bundle(int8).ensemble, varied_scripts(own.spec)
    assert len(list(tmp_path.glob("*/step.onnx"))) == 4
    assert worst_errors(*(list(chain(*play(each, scripts))) for each in (own, shared))).max() == 0


def test_layers_whose_weights_begin_alike_are_told_apart():
    member = make_member()
    with torch.no_grad():
        for layer in (layers := [each for each in member.policy.modules() if isinstance(each, nn.Linear)]):
            layer.weight[0] = 0
    assert len(set().union(*sample_inputs(member))) == len(layers)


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


def test_a_cpu_that_would_overflow_gets_the_same_scores_from_unsigned_weights(int8, monkeypatch):
    ours = load_bundle(int8).ensemble
    scripts, asked = varied_scripts(ours.spec), []
    monkeypatch.setattr(onnx_backend, "_overflows", lambda probe: asked.append(probe.exists()) or True)
    unsigned = load_bundle(int8).ensemble
    assert sorted(asked) == [False] * 2 + [True] * 6  # EnvDrop has no integers
    assert worst_errors(*(list(chain(*play(each, scripts))) for each in (ours, unsigned))).max() < 1e-4


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="no qemu-user")
@pytest.mark.slow
def test_an_emulated_cpu_without_vnni_passes_the_self_check_with_the_same_bits_in_any_batch(int8):
    program = """
import sys
from pathlib import Path
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import play
from vlnse.runtimes.onnx_backend import _overflows

bundle = Path(sys.argv[1])
assert _overflows(bundle / "member-0/overflow.onnx")
ours = load_bundle(bundle).ensemble
scripts = varied_scripts(ours.spec)
for script, together in zip(scripts, play(ours, scripts)):
    assert all((one[:3] == other[:3]).all() for one, other in zip(play(ours, [script])[0], together))
"""
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", program, int8], check=True)


@pytest.mark.parametrize("seed", range(5))
def test_outlying_channels_cost_a_layer_little_accuracy(seed):
    """Two channels are always large, as after BERT's LayerNorm. One is large only on rows never sampled."""
    random = np.random.default_rng(seed)
    weight, rows = (random.normal(size=(count, 256)).astype(np.float32) for count in (64, 200))
    outlying = random.choice(256, 3, replace=False)
    rows[:, outlying[:2]] *= 60
    rows[100:, outlying[2]] = 20
    weight[:, outlying] /= 10
    factors = quantisation.channel_factors([weight], rows[:100])
    integers, scales = quantisation.integer_weights(weight, factors, rows[:100])

    def rounded(rows):
        steps = np.abs(rows).max(1, keepdims=True) / 127
        return np.rint(rows / steps) * steps

    unseen = rows[100:]
    rotated = ((unseen * factors).reshape(-1, 32) @ quantisation.rotation(256)).reshape(unseen.shape)
    ours, plain = rounded(rotated) @ integers * scales, rounded(unseen) @ rounded(weight).T
    assert (ours - unseen @ weight.T).std() < (plain - unseen @ weight.T).std() / 4


def test_weights_are_rounded_so_that_their_errors_cancel_on_usual_rows():
    random = np.random.default_rng(0)
    weight, ones = random.normal(size=(64, 512)).astype(np.float32), np.ones(512, np.float32)
    rows = (random.normal(size=512) + random.normal(0, 0.1, (40, 512))).astype(np.float32)
    rotated = (rows[20:].reshape(-1, 32) @ quantisation.rotation(512)).reshape(20, 512)
    informed, nearest = (
        (
            rotated @ np.multiply(*quantisation.integer_weights(weight, ones, seen)) - rows[20:] @ weight.T
        ).std()
        for seen in (rows[:20], rows[:0])
    )
    assert informed < nearest / 2


def test_only_a_sensitive_member_keeps_layers_in_fp32_and_that_lowers_its_error(tmp_path, monkeypatch):
    def export(member):
        found = export_members([member], "sum", tmp_path / "bundle", {}, Options("int8", 0)).provenance
        return found["shares_in_fp32"][0], found["largest_error"]

    monkeypatch.setattr(verification, "typical_scripts", varied_scripts)  # agreement is not at issue
    assert export(make_member())[0] == 0
    touchy = make_member(layers=2)
    with torch.no_grad():
        for layer in (touchy.policy.layers[-1].attention.query, touchy.policy.layers[-1].attention.key):
            layer.weight *= 8
    share, error = export(touchy)
    assert 0.2 < share < 0.5 and error < 0.1  # a fifth would not have been enough
    monkeypatch.setattr(sensitivity, "MOST_ERROR", np.inf)
    share, error = export(touchy)
    monkeypatch.setattr(sensitivity, "MOST_IN_FP32", 0)
    assert 0 < share <= 0.2 and error < 0.7 * export(touchy)[1]


class ReadsPanoramas(BagOfWords):
    needs_panorama = True

    def __init__(self, config):
        super().__init__(config)
        self.views = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, config.hidden, bias=False))

    def step(self, memory, state, seen):
        return super().step(memory, {"state": state["state"] + self.views(seen.panorama).mean(1)}, seen)


@pytest.mark.parametrize(("kind", "stored"), [("int8", TensorProto.INT8), ("fp16", TensorProto.FLOAT16)])
def test_a_linear_layer_on_a_whole_panorama_is_converted_too(kind, stored, tmp_path):
    member = make_member()
    torch.manual_seed(0)
    policy = ReadsPanoramas(PolicyConfig(feature_width=32, vocab_size=member.tokenizer.size, hidden=64))
    manifest = export_members([replace(member, policy=policy)], "sum", tmp_path / "b", {}, Options(kind, 0))
    weights = onnx.load(tmp_path / "b/member-0/step.onnx").graph.initializer
    assert [weight.data_type for weight in weights if len(weight.dims) == 2 and 256 in weight.dims] == [
        stored
    ] * 2
    assert 0 < manifest.provenance["largest_error"] < 0.01


@pytest.mark.parametrize("fault", ["one scale", "plain sums", "no fixed widths"])
def test_export_refuses_int8_that_depends_on_the_batch(fault, members, tmp_path, monkeypatch):
    add = Rewriter.add

    def one_scale(self, operator, *inputs, **settings):
        if operator != "ReduceMax":
            return add(self, operator, *inputs, **settings)
        return add(self, "Max", add(self, operator, *inputs, **settings), add(self, operator, inputs[0]))

    if fault == "one scale":
        monkeypatch.setattr(Rewriter, "add", one_scale)
    elif fault == "plain sums":
        monkeypatch.setattr("vlnse_export.int8.add_invariant", lambda graph, node: graph.nodes.append(node))
        monkeypatch.setattr(attention, "_match", lambda graph, node: None)
    else:
        monkeypatch.setattr(attention, "LANES", 1)
    with pytest.raises(InputError, match="changes with its batch"):
        export_members(members[1:3], "sum", tmp_path / "bundle", {}, Options("int8", 0))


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


def test_export_measures_agreement_on_the_users_episodes(world, trained_run, tmp_path, monkeypatch):
    ensemble = write_ensemble(tmp_path, str(snapshots_of(trained_run)[0]))  # still unsure of itself
    episodes = "--data", world.data, "--features", world.features, "--split", "val_unseen"
    export, bundle = ("vlnse-export", "--ensemble", ensemble, "--precision", "int8"), tmp_path / "best.bundle"
    assert "all of --data, --features and --split" in refusal(*export, *episodes[:2])
    assert "val_unseen episodes agree" in run(*export, *episodes).stdout
    stored = (bundle / MANIFEST).read_text()
    agreement = json.loads(stored)["provenance"]["agreement"]
    assert read_manifest(bundle).precision == "int8" and agreement["same"] / agreement["decisions"] >= 0.99
    assert agreement["success"]["exported"] == run_json("vlnse", "eval", "--bundle", bundle, *episodes)["sr"]

    for module in ("quantisation", "int8"):  # three bits in place of eight
        monkeypatch.setattr(f"vlnse_export.{module}.LEVELS", 3)
    monkeypatch.setattr(sensitivity, "MOST_ERROR", np.inf)  # or fp32 layers would make up for them
    trial = SplitTrial(load_split(world.data, "val_unseen"), world.features)
    with pytest.raises(InputError, match=r"--min-agreement is 0\.99"):
        export_ensemble(ensemble, bundle, Options("int8", trial=trial))
    assert (bundle / MANIFEST).read_text() == stored


@pytest.mark.parametrize("arch", ["duet", "hamt"])
@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.1), ("fp16", 0.005)])
def test_members_that_read_every_view_take_the_other_precisions(arch, kind, limit, tmp_path):
    """Export itself refuses int8 scores that change with their batch."""
    manifest = export_members([make_member(arch)], "sum", tmp_path / "bundle", {}, Options(kind, 0.9))
    assert 1e-5 < manifest.provenance["largest_error"] < limit
    assert load_bundle(tmp_path / "bundle").id == manifest.id
