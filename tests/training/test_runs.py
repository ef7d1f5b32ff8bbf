import json
import resource
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.servers import wait_until
from tests.commands import command_line, refusal, run
from tests.training.small_world import brief_run, brief_setup, train_arguments
from vlnse.base.errors import InputError
from vlnse.members.snapshot import read_header, snapshots_of
from vlnse.training.config import read_assignments, read_config_file, resolve_config
from vlnse.training.run_folder import claim, load_state
from vlnse.training.setup import set_up
from vlnse.world.features import open_features, write_tsv
from vlnse.world.splits import load_split


def assert_same_snapshots(one, other):
    assert len(snapshots_of(one)) == len(snapshots_of(other)) > 0
    for ours, theirs in zip(snapshots_of(one), snapshots_of(other), strict=True):
        torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=0)


def test_a_run_keeps_each_periods_best_with_its_history(world, tmp_path):
    made = brief_run(world, tmp_path, "iterations=8", "validate_every=1")
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    logged = {event.step: event.value for event in logs.Scalars("validation/sr")}
    assert len(logged) == 8
    assert len(set(logged.values())) > 1
    assert {"train/imitation", "train/a2c", "train/learning_rate"} <= set(logs.Tags()["scalars"])
    for period, (path, iterations) in enumerate(zip(made, [range(1, 5), range(5, 9)], strict=True), 1):
        header = read_header(path)
        history = header.history
        assert (history.period, history.iteration in iterations) == (period, True)
        assert history.metrics["sr"] == pytest.approx(max(logged[iteration] for iteration in iterations))
        assert history.trained_on == load_split(world.data, "val_seen").scans
        assert history.selected_on == load_split(world.data, "val_unseen:a").scans
        assert header.features == open_features(world.features).identity
    assert resolve_config(read_config_file(tmp_path / "run.json")).model["hidden"] == 64


@pytest.mark.parametrize(("kind", "related"), [("cyclic", True), ("restart", False)])
def test_cycles_keep_their_last_weights(world, tmp_path, kind, related):
    made = brief_run(world, tmp_path, f"snapshots={kind}")
    histories = [read_header(path).history for path in made]
    assert [(history.iteration, history.selected_on) for history in histories] == [(3, []), (6, [])]
    first, second = (load_file(path)["view.weight"].flatten() for path in made)
    assert (torch.cosine_similarity(first, second, 0) > 0.5) == related


def test_kills_and_a_full_disk_change_nothing(world, tmp_path):
    settings = (
        "iterations=24",
        "periods=3",
        "validate_every=5",
        "save_every_seconds=0.001",
        "model.dropout=0.1",
    )
    broken = tmp_path / "broken"
    brief_run(world, tmp_path / "unbroken", *settings)
    arguments = train_arguments(world, broken, *settings)

    with subprocess.Popen(command_line("vlnse", *arguments), stderr=subprocess.DEVNULL) as training:
        try:
            wait_until(lambda: snapshots_of(broken), 120)
        finally:
            training.kill()
    reached = load_state(broken)[0].iteration
    assert 0 < reached < 24

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    assert "run the same command to resume" in refusal("vlnse", *arguments, preexec_fn=limit_file_size)
    assert load_state(broken)[0].iteration == reached

    brief_run(world, broken, *settings)
    assert_same_snapshots(tmp_path / "unbroken", broken)
    torch.testing.assert_close(load_state(broken)[1], load_state(tmp_path / "unbroken")[1], rtol=0, atol=0)
    assert not list(broken.rglob("*.partial"))


def test_a_run_never_overwrites_another(world, tmp_path):
    out = tmp_path / "run"
    before = [path.stat().st_mtime_ns for path in brief_run(world, out)]
    assert [path.stat().st_mtime_ns for path in brief_run(world, out)] == before
    with pytest.raises(InputError, match="seed is 0 there, and 1 here"):
        brief_run(world, out, "seed=1")
    with pytest.raises(InputError, match="the content of val_split"):
        brief_run(world, out, "val_split=val_unseen:b")
    with pytest.raises(InputError, match="is not a run"):
        brief_run(world, tmp_path)
    with claim(out, brief_setup(world).record()), pytest.raises(InputError, match="Another process"):
        brief_run(world, out)


def test_a_damaged_state_is_not_resumed(world, tmp_path):
    brief_run(world, tmp_path)
    content = bytearray((tmp_path / "state.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "state.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="does not match its checksum"):
        brief_run(world, tmp_path)


def test_a_member_brings_its_buildings_and_its_scale_to_further_training(world, tmp_path):
    [_, start] = brief_run(world, tmp_path / "run")
    further = brief_setup(world, f"init={start}", "val_split=val_unseen:b")
    assert further.history().selected_on == load_split(world.data, "val_unseen").scans

    graphs = {
        scan: graph for split in (*further.splits, further.validation) for scan, graph in split.graphs.items()
    }
    places = [(scan, viewpoint) for scan, graph in graphs.items() for viewpoint in graph.viewpoints]
    write_tsv(tmp_path / "large.tsv", [(*place, 255 * further.features.panorama(*place)) for place in places])
    with pytest.raises(InputError, match="not on the scale"):
        set_up(further.config, world.data, open_features(tmp_path / "large.tsv"))


def test_a_loss_that_is_not_finite_stops_the_run(world, tmp_path):
    with pytest.raises(InputError, match="not finite at iteration 2"):
        brief_run(world, tmp_path, "learning_rate=1e30")
    assert not snapshots_of(tmp_path)


def test_two_processes_train_as_one(world, tmp_path):
    # Imitation alone, because the critic has dropout, which differs by process.
    settings = (
        "model.dropout=0",
        "feature_dropout=0",
        "a2c_weight=0",
        "optimizer=rmsprop",
        "learning_rate=1e-4",
    )
    brief_run(world, tmp_path / "one", *settings)
    launcher = (
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    )
    run("torchrun", *launcher, "-m", "vlnse", *train_arguments(world, tmp_path / "two", *settings))
    one, two = (load_state(tmp_path / name)[1] for name in ("one", "two"))
    for name in ("policy/view.weight", "policy/text.tokens.weight", "policy/next_state.weight"):
        torch.testing.assert_close(one[name], two[name], rtol=0, atol=2e-5)
    assert read_header(snapshots_of(tmp_path / "two")[0]).history.metrics["episodes"] == 150


def test_sub_instructions_are_asked_for_and_their_source_is_recorded(world, tmp_path):
    split = tmp_path / "mine.json"
    split.write_text((world.data / "R2R_val_seen.json").read_text())
    settings = ("arch=past-action", f"train_split={split}")
    with pytest.raises(InputError, match="--sub-instructions clauses"):
        brief_run(world, tmp_path / "run", *settings)
    [path, _] = brief_run(world, tmp_path / "run", *settings, "sub_instructions=clauses")
    assert "automatic" in json.loads((tmp_path / "run" / "run.json").read_text())["notes"]["sub_instructions"]
    assert "automatic" in read_header(path).history.notes["sub_instructions"]
    given = brief_setup(world, *settings, f"sub_instructions={world.data / 'FGR2R_val_seen.json'}")
    assert given.guidance == "FGR2R, for 360 of 360 instructions"


def test_limits_grow_to_fit_long_episodes(world, tmp_path):
    items = json.loads((world.data / "R2R_val_seen.json").read_text())
    long = [item | {"path": item["path"][:2] * 6, "instructions": ["go on " * 50]} for item in items]
    (tmp_path / "long.json").write_text(json.dumps(long))
    model = brief_setup(world, f"train_split={tmp_path / 'long.json'}").config.model
    assert (model["max_tokens"], model["max_moves"]) == (160, 22)


def test_config_files_and_flags_say_the_same(tmp_path):
    flags = resolve_config(
        read_assignments(["arch=envdrop", "preset=paper", "learning-rate = 3e-4", "model.subout=tanh"])
    )
    toml = '# mine\r\narch = "envdrop"\r\npreset = "paper"\r\n'
    toml += 'learning_rate = 3e-4\r\n[model]\r\nsubout = "tanh"\r\n'
    (tmp_path / "réglages.toml").write_bytes(toml.encode("utf-8-sig"))
    assert resolve_config(read_config_file(tmp_path / "réglages.toml")) == flags
    assert (flags.optimizer, flags.batch, flags.reward, flags.learning_rate) == ("rmsprop", 64, "plain", 3e-4)


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("preset=smal", "Did you mean small"),
        ("arch=prevelant", "Did you mean prevalent"),
        ("learning_rat=1", "Did you mean learning_rate"),
        ("model.hiden=1", "Did you mean hidden"),
        ("batch=0", "batch: Input should be greater than 0"),
        ("model.heads=3", "multiple of heads"),
        ("batch", "NAME=VALUE"),
    ],
)
def test_mistaken_settings_are_explained(world, assignment, complaint):
    with pytest.raises(InputError, match=complaint):
        brief_setup(world, assignment)
