import json
import os
import pickle
import shutil
import zipfile
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.core.authors import authors_checkpoint, pretraining_file, write_ensemble, write_member
from tests.members import make_member
from vlnse.base.errors import InputError
from vlnse.base.files import sha256
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import play
from vlnse.evaluation.calibration import UNDECIDED
from vlnse.members.ensemble_file import (
    EnsembleFile,
    MemberEntry,
    StoredCalibration,
    read_ensemble_file,
    write_chosen,
    write_ensemble_file,
)
from vlnse.members.loading import ensemble_spec, load_members
from vlnse.members.snapshot import read_header, save_snapshot, write_tensor_file
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.features import check_features, open_features
from vlnse.world.splits import load_split


def load(folder, *entries, **fields):
    return load_members(read_ensemble_file(write_ensemble(folder, *entries, **fields)).members)


def assert_same_weights(found, expected, dtype=torch.float32):
    wanted = {key: weight.to(dtype).float() for key, weight in expected.policy.state_dict().items()}
    torch.testing.assert_close(dict(found.policy.state_dict()), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("arch", ["prevalent", "oscar", "envdrop", "hamt", "duet"])
def test_architecture_and_sizes_come_from_the_checkpoint(tmp_path, capsys, arch):
    member, entry = write_member(tmp_path, arch, hidden=128, layers=3, width=20)
    [found] = load(tmp_path, entry)
    assert (found.policy.arch, found.policy.config) == (arch, member.policy.config)
    assert found.tokenizer.definition == member.tokenizer.definition
    assert_same_weights(found, member)
    said = capsys.readouterr().err
    assert f"assumed arch {arch}" in said
    assert f"max_moves {member.policy.config.max_moves}" in said


def test_an_entry_gives_what_a_checkpoint_does_not_carry(tmp_path):
    _, bert = write_member(tmp_path)
    _, envdrop = write_member(tmp_path, "envdrop")
    aware, other = load(
        tmp_path,
        bert | {"arch": "past-action", "max_tokens": 160, "max_moves": 30},
        envdrop | {"subout": "tanh"},
    )
    assert (aware.spec.arch, aware.spec.max_tokens, aware.spec.max_moves) == ("past-action", 160, 30)
    assert other.policy.config.subout == "tanh"
    with pytest.raises(InputError, match="weights of a prevalent model"):
        load(tmp_path, bert | {"arch": "oscar"})


@pytest.mark.parametrize("form", ["module prefix", "legacy", "half", "gpu", "unused parts"])
def test_checkpoints_as_people_have_them(tmp_path, form):
    member, entry = write_member(tmp_path)
    saved, path = authors_checkpoint(member), tmp_path / entry["path"]
    weights = saved["vln_bert"]["state_dict"]
    if form == "module prefix":
        saved["vln_bert"]["state_dict"] = {f"module.{key}": weight for key, weight in weights.items()}
    elif form == "half":
        weights |= {key: weight.half() for key, weight in weights.items()}
    elif form == "unused parts":
        weights |= dict.fromkeys(
            ["img_projection.weight", "vln_bert.addlayer.0.lang_inter.dense.bias"], torch.ones(1)
        )
    torch.save(saved, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "gpu":
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
        assert b"cuda:0" in path.read_bytes()
    assert_same_weights(load(tmp_path, entry)[0], member, torch.half if form == "half" else torch.float32)


@pytest.mark.parametrize(
    ("key", "weight", "complaint"),
    [
        ("state_proj.bias", None, "lacks vln_bert/state_proj.bias"),
        ("vln_bert.embeddings.word_embeddings.weight", None, "lacks .*word_embeddings.weight"),
        ("object_head.weight", torch.ones(2), "does not: vln_bert/object_head.weight"),
        ("state_proj.bias", torch.ones(3), r"state_proj.bias has shape \[3\]"),
        ("state_proj.bias", torch.full((64,), torch.nan), "state_proj.bias holds NaN"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, key, weight, complaint):
    member, entry = write_member(tmp_path)
    saved = authors_checkpoint(member)
    weights = saved["vln_bert"]["state_dict"] | {key: weight}
    saved["vln_bert"]["state_dict"] = {name: value for name, value in weights.items() if value is not None}
    torch.save(saved, tmp_path / entry["path"])
    with pytest.raises(InputError, match=complaint):
        load(tmp_path, entry)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, 2))])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, save):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"vln_bert": Trap()}, tmp_path / "model")
    with pytest.raises(InputError, match="would run code"):
        load(tmp_path, "model")
    assert not (tmp_path / "ran").exists()


def test_files_that_are_not_members_are_refused(tmp_path):
    member, entry = write_member(tmp_path)
    torch.save({"bert.lalayer.0.output.dense.weight": torch.ones(2, 2)}, tmp_path / "pretraining")
    torch.save(
        {"vln_bert": {"state_dict": {"vln_bert.encoder.x_layers.0.w": torch.ones(2)}}}, tmp_path / "hamt"
    )
    save_file({"weight": torch.ones(2)}, tmp_path / "foreign")
    save_snapshot(tmp_path / "snapshot", member)
    (tmp_path / "cut snapshot").write_bytes((tmp_path / "snapshot").read_bytes()[:-100])
    (tmp_path / "cut checkpoint").write_bytes((tmp_path / entry["path"]).read_bytes()[:-1000])
    (tmp_path / "page").write_text("<html>Quota exceeded</html>")
    (tmp_path / "empty").touch()
    for name, complaint in {
        "pretraining": "pretraining weights",
        "hamt": "another project's",
        "foreign": "not a vlnse snapshot",
        "cut snapshot": "cut off",
        "cut checkpoint": "cut off",
        "page": "is a web page",
        "empty": "not a checkpoint",
        ".": "is a folder",
    }.items():
        with pytest.raises(InputError, match=complaint):
            load(tmp_path, name)


def test_the_vocabulary_must_be_the_checkpoints(tmp_path):
    _, entry = write_member(tmp_path, "envdrop")
    with pytest.raises(InputError, match="does not carry its vocabulary"):
        load(tmp_path, entry["path"])
    with (tmp_path / entry["vocab"]).open("a") as file:
        file.write("extra\n")
    with pytest.raises(InputError, match=r"trained with (\d+) tokens"):
        load(tmp_path, entry)


def test_files_saved_on_windows_in_a_folder_with_accents(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    member, entry = write_member(folder, name="période 1")
    path, vocabulary = write_ensemble(folder, entry), folder / entry["vocab"]
    path.write_text(
        json.dumps({"members": [entry]}, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n"
    )
    vocabulary.write_text(vocabulary.read_text() + "\n", "utf-8-sig", newline="\r\n")
    [found] = load_members(read_ensemble_file(path).members)
    assert (found.name, found.tokenizer.definition) == ("période 1", member.tokenizer.definition)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"members": []}', "members: List should have at least 1"),
        ('{"members": [{"path": "a", "vocabulary": "b"}]}', "members.0.vocabulary"),
        ('{"members": ["a"], "vote": "max"}', "vote"),
        ('{"members": ["a",]}', "line 1 column"),
        ('{"version": 99, "members": ["a"], "new": 1}', "Upgrade vlnse"),
    ],
)
def test_a_faulty_ensemble_file_is_explained(tmp_path, text, complaint):
    (tmp_path / "best.json").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read_ensemble_file(tmp_path / "best.json")


def test_an_ensemble_file_stays_relative_to_its_folder(tmp_path):
    _, entry = write_member(tmp_path)
    write_ensemble_file(tmp_path / "deep" / "copy.json", read_ensemble_file(write_ensemble(tmp_path, entry)))
    stored = json.loads((tmp_path / "deep" / "copy.json").read_text())
    assert stored["members"] == [{"path": "../prevalent", "vocab": "../prevalent.txt"}]


def test_a_member_that_was_overwritten_is_refused(tmp_path):
    _, entry = write_member(tmp_path)
    entry["sha256"] = sha256(tmp_path / entry["path"])
    assert load(tmp_path, entry)
    write_member(tmp_path, seed=1)
    with pytest.raises(InputError, match="has changed since"):
        load(tmp_path, entry)


def test_the_authors_two_families_must_declare_their_features(tmp_path):
    entries = [write_member(tmp_path, arch, width=2048)[1] for arch in ("prevalent", "envdrop")]
    with pytest.raises(InputError, match="'places365' and 'imagenet'"):
        ensemble_spec(load(tmp_path, *entries), "sum")
    spec = ensemble_spec(load(tmp_path, *entries, features="imagenet"), "sum")
    assert (spec.features.name, spec.max_moves, spec.needs_panorama) == ("imagenet", 35, True)
    with pytest.raises(InputError, match="2048 and 32 wide"):
        ensemble_spec(load(tmp_path, entries[0], write_member(tmp_path, "oscar")[1]), "sum")


def test_a_snapshot_holds_the_whole_member(tmp_path):
    member = make_member("envdrop", subout="tanh", max_moves=9)
    save_snapshot(tmp_path / "one.safetensors", member)
    [found] = load(tmp_path, "one.safetensors")
    assert (found.name, found.policy.config, found.assumptions) == ("one", member.policy.config, ())
    assert_same_weights(found, member)

    newer = read_header(tmp_path / "one.safetensors").model_copy(update={"version": 99})
    write_tensor_file(tmp_path / "newer", newer, {})
    with pytest.raises(InputError, match="Upgrade vlnse"):
        load(tmp_path, "newer")


@pytest.mark.parametrize(
    ("arch", "settings"),
    [("duet", {}), ("duet", {"distances": False}), ("duet", {"gate": False}), ("hamt", {"step_rows": 50})],
)
def test_a_pretraining_file_runs_only_when_that_is_meant(tmp_path, arch, settings):
    member, entry = write_member(tmp_path, arch, width=48, **settings)
    torch.save(pretraining_file(member), tmp_path / entry["path"])
    with pytest.raises(InputError, match=f"a {arch} model's pre-training file"):
        load(tmp_path, entry)
    [found] = load(tmp_path, entry | {"pretraining": True})
    assert found.policy.config == member.policy.config
    assert_same_weights(found, member)


@pytest.mark.parametrize("arch", ["duet", "hamt"])
def test_a_fine_tuned_models_bare_weights_are_no_pretraining_file(tmp_path, arch):
    member, entry = write_member(tmp_path, arch)
    torch.save(authors_checkpoint(member)["vln_bert"]["state_dict"], tmp_path / entry["path"])
    assert_same_weights(load(tmp_path, entry)[0], member)


def test_a_hamt_runs_only_on_the_published_features_that_it_read(world, tmp_path):
    split, views = load_split(world.data, "val_unseen:a"), open_features(world.features)
    files = {"vit-b16-imagenet": "pth_vit_base_patch16_224_imagenet.hdf5"}
    files["vit-b16-e2e"] = "pth_vit_base_patch16_224_imagenet_r2r.e2e.ft.22k.hdf5"
    for file in files.values():
        shutil.copy(world.features, tmp_path / file)
    _, moved = write_member(tmp_path, "hamt", width=views.width)

    def check(name, *entries):
        wanted = ensemble_spec(load(tmp_path, *entries), "sum").features
        check_features(wanted, open_features(tmp_path / files[name]), split)

    for folder, (right, wrong) in {"vitbase-finetune": files, "vitbase-finetune-e2e": [*files][::-1]}.items():
        (tmp_path / folder / "ckpts").mkdir(parents=True)
        published = moved | {"path": shutil.copy(tmp_path / "hamt", tmp_path / folder / "ckpts")}
        (link := tmp_path / f"link to {folder}").symlink_to(published["path"])
        for entry in (published, moved | {"path": link.name}, moved | {"features": right}):
            check(right, entry)
            with pytest.raises(InputError, match=f"they are '{right}' and '{wrong}'"):
                check(wrong, entry)
        check(wrong, published | {"features": wrong})
        for entries in ([moved], [published, moved]):
            with pytest.raises(InputError, match="Nothing says whether"):
                check(right, *entries)


def test_a_result_keeps_the_calibration_of_the_same_members_alone(tmp_path, capsys):
    one, two = (MemberEntry(path=str(tmp_path / name), sha256=name) for name in "ab")
    aware = one.model_copy(update={"arch": "past-action"})
    path, first = tmp_path / "best.json", EnsembleFile(members=[one, two, aware])
    stored = StoredCalibration(members=first.key(), weights=UNDECIDED, fitted_on="val", quality={})
    for again, kept in [
        (first, True),
        (EnsembleFile(members=[two, aware, one]), True),
        (EnsembleFile(members=[one]), False),
        (EnsembleFile(members=first.members, vote="mean-probability"), False),
        (EnsembleFile(members=[one, two.model_copy(update={"max_moves": 3}), aware]), False),
    ]:
        write_ensemble_file(path, first.model_copy(update={"calibration": stored}))
        write_chosen(path, again)
        assert ("Run `vlnse calibrate` again" not in capsys.readouterr().err) == kept
        assert read_ensemble_file(path).valid_calibration() == (UNDECIDED if kept else None)


def test_a_hamt_that_picks_objects_is_refused_by_name(tmp_path):
    member, entry = write_member(tmp_path, "hamt")
    saved = authors_checkpoint(member)
    saved["vln_bert"]["state_dict"]["vln_bert.ref_object.net.0.bias"] = torch.ones(64)
    torch.save(saved, tmp_path / entry["path"])
    with pytest.raises(InputError, match="HAMT for REVERIE"):
        load(tmp_path, entry)


@pytest.mark.parametrize("arch", ["prevalent", "envdrop"])
def test_a_model_trained_with_four_angle_values_gives_its_own_scores(tmp_path, arch):
    """Its weights for one copy of the angles are the sum of those for 32."""
    member, entry = write_member(tmp_path, arch)
    original = deepcopy(member)
    with torch.no_grad():
        for name, layer in member.policy.named_children():
            if name in ("pose", "view", "input_gates", "view_query", "candidate_query"):
                weight = layer.weight.T if name.endswith("query") else layer.weight
                narrow = torch.cat([weight[:, :-128], weight[:, -128:].unflatten(1, (32, 4)).sum(1)], 1)
                layer.weight.data = narrow.T if name.endswith("query") else narrow
    torch.save(authors_checkpoint(member), tmp_path / entry["path"])
    ensemble = torch_ensemble([original, *load(tmp_path, entry)])
    expected, found = np.hstack(play(ensemble, varied_scripts(ensemble.spec)[:1])[0])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
