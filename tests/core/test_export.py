import json
import platform
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.commands import refusal, run
from tests.core.authors import write_ensemble, write_member, write_with_logits
from tests.members import make_bundle, make_member, sharp_member
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import read_manifest, write_manifest
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import load_self_check, play, save_self_check, worst_errors
from vlnse.runtimes import convolutions, shared_weights
from vlnse.runtimes.choice import torch_ensemble
from vlnse_export import bundling


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("bundle"), members=1)


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy.bundle")


def test_export_replaces_a_bundle_and_nothing_else(tmp_path):
    ensemble, out = write_ensemble(tmp_path, write_member(tmp_path)[1]), tmp_path / "best.bundle"
    first = bundling.export_ensemble(ensemble, out)
    assert bundling.export_ensemble(ensemble, out).id == first.id
    assert first.provenance["members"][0]["assumed"][0] == "arch prevalent"
    assert all(path.stat().st_mode & 0o044 == ensemble.stat().st_mode & 0o044 for path in out.rglob("*"))

    (out / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal("vlnse-export", "--ensemble", ensemble)
    with pytest.raises(InputError, match="would be lost"):
        bundling.export_ensemble(ensemble, tmp_path)
    assert load_bundle(out).id == first.id


def test_a_graph_that_differs_from_torch_is_refused_and_the_old_bundle_stays(bundle, monkeypatch):
    before, export = read_manifest(bundle), bundling.export_graphs

    def export_slightly_wrong(member, *where):
        wrong = make_member()
        with torch.no_grad():
            wrong.policy.next_state_norm.bias += 0.05  # shows only from the second step on
        return export(wrong, *where)

    monkeypatch.setattr(bundling, "export_graphs", export_slightly_wrong)
    with pytest.raises(InputError, match="prevalent-0 differs from torch"):
        bundling.export_members([make_member()], "sum", bundle, {})
    assert load_bundle(bundle).manifest == before
    assert list(bundle.parent.iterdir()) == [bundle]


def test_damage_to_any_file_is_found(bundle):
    for name in read_manifest(bundle).files:
        whole = (bundle / name).read_bytes()
        (bundle / name).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(InputError, match=f"{name} does not match"):
            load_bundle(bundle)
        (bundle / name).unlink()
        with pytest.raises(InputError, match=f"{name} is missing"):
            load_bundle(bundle)
        (bundle / name).write_bytes(whole)


def test_an_edited_or_newer_manifest_is_refused(bundle):
    path = bundle / "manifest.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored).replace('"max_moves": 15', '"max_moves": 16'))
    with pytest.raises(InputError, match="its own checksum"):
        load_bundle(bundle)
    path.write_text(json.dumps(stored | {"version": 4}))
    with pytest.raises(InputError, match="Upgrade vlnse"):
        load_bundle(bundle)


def test_loading_replays_the_recorded_episode(bundle):
    spec, (script, scores) = read_manifest(bundle).ensemble, load_self_check(bundle / "episode.npz")
    save_self_check(
        bundle / "episode.npz", script, [*scores[:-1], scores[-1]._replace(scores=scores[-1].scores + 2e-4)]
    )
    (bundle / "manifest.json").unlink()
    write_manifest(bundle, spec, {})
    with pytest.raises(InputError, match="misses the scores recorded"):
        load_bundle(bundle)


def test_a_loaded_bundle_no_longer_needs_its_files(tmp_path):
    bundle = make_bundle(tmp_path, members=4, archs=["prevalent", "oscar", "past-action", "envdrop"])
    ensemble, (script, scores) = load_bundle(bundle).ensemble, load_self_check(bundle / "episode.npz")
    for path in bundle.glob("*/*"):
        with path.open("r+b") as file:  # in place, as `cp` overwrites
            file.write(bytes(path.stat().st_size))
    np.testing.assert_allclose(
        np.hstack(play(ensemble, [script])[0]), np.hstack([each.scores for each in scores]), rtol=0, atol=1e-4
    )


def test_a_bundle_loads_without_torch_or_telemetry(bundle, tmp_path):
    code = (
        "import sys; from vlnse.bundle.loading import *; load_bundle(Path(sys.argv[1])); print(*sys.modules)"
    )
    (home := tmp_path / "home").mkdir()
    result = subprocess.run(
        [sys.executable, "-c", code, bundle], capture_output=True, check=True, env={"HOME": str(home)}
    )
    assert not {b"torch", b"huggingface_hub"} & set(result.stdout.split())
    assert not list(home.iterdir())  # where ONNX Runtime's telemetry would store a device id


def test_a_correct_member_whose_rounding_builds_up_is_exported(tmp_path):
    member = sharp_member("prevalent", gain=6)
    export = bundling.export_members([member], "sum", tmp_path / "bundle", {})
    ours, scripts = load_bundle(tmp_path / "bundle").ensemble, varied_scripts(export.ensemble)
    running_free = [list(chain(*play(each, scripts))) for each in (ours, torch_ensemble([member]))]
    assert export.provenance["largest_error"] < 1e-4 < worst_errors(*running_free)[0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="convolutions are for x86")
@pytest.mark.parametrize("arch", ["oscar", "hamt"])
def test_large_layers_run_as_convolutions_and_keep_no_file_mapped(arch, tmp_path, monkeypatch):
    """Export compares them with torch. HAMT's history has no rows at a first step."""
    monkeypatch.setattr(shared_weights, "CACHED_BYTES", 0)
    monkeypatch.setattr(convolutions, "LEAST_WEIGHTS", 0)
    bundling.export_members([make_member(arch)], "sum", bundle := tmp_path / "bundle", {})
    rewritten = onnx.load_from_string(convolutions.with_convolutions(bundle / "member-0/step.onnx"))
    kinds = [node.op_type for node in rewritten.graph.node]
    assert kinds.count("Conv") >= 10 > kinds.count("Gemm")
    loaded = load_bundle(bundle)
    assert str(loaded.path) not in Path("/proc/self/maps").read_text()


def test_features_that_end_in_logits_are_read_as_eval_reads_them(world, tmp_path):
    views = write_with_logits(world, tmp_path / "views.tsv")
    ensemble = write_ensemble(tmp_path, write_member(tmp_path, width=views.width)[1] | {"max_moves": 2})
    inputs = "--data", world.data, "--features", tmp_path / "views.tsv", "--split", "val_unseen:a"
    assert run("vlnse-export", "--ensemble", ensemble, *inputs).stderr.count("without the 1,000 logits") == 1
