import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import run
from tests.core.authors import give_calibration, write_ensemble
from tests.training.small_world import brief_run, brief_setup, train_arguments
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.files import sha256
from vlnse.cli.commands.average import command as average
from vlnse.evaluation.local import evaluate
from vlnse.members import snapshot as snapshot_files
from vlnse.members.ensemble_file import EnsembleFile, read_ensemble_file, write_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.snapshot import read_header, snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.training.distillation import distill, distillation_config
from vlnse.training.setup import set_up
from vlnse.training.teacher import Teacher
from vlnse.training.trainer import PolicyTrainer
from vlnse.world.features import open_features
from vlnse.world.splits import load_split


def teacher_of(folder, *snapshots, **settings):
    return Teacher(write_ensemble(folder, *map(str, snapshots), **settings))


@pytest.mark.parametrize("vote", ["sum", "mean-probability"])
def test_a_member_has_nothing_to_learn_from_copies_of_itself(world, trained_run, tmp_path, vote):
    early, *_, late = snapshots_of(trained_run)

    def loss(*snapshots):
        teacher, features = teacher_of(tmp_path, *snapshots, vote=vote), open_features(world.features)
        # With imitation too, the taught steps are only some of the rollout's.
        config = distillation_config(teacher, {"init": str(early), "imitation_weight": 1})
        trainer = PolicyTrainer(
            set_up(config, world.data, features, teacher), None, torch.device("cpu"), Group()
        )
        return trainer.learner.find_gradients(trainer.draw_batch(1), features)["distillation"]

    assert abs(loss(early, early)) < 1e-4
    assert loss(early, late) > 0.05


def test_a_weak_student_learns_from_the_teacher_alone(world, trained_run, tmp_path):
    early, *_, before, late = snapshots_of(trained_run)
    ensemble, out = write_ensemble(tmp_path, str(before), str(late)), tmp_path / "student"
    inputs = "--data", world.data, "--features", world.features
    run(
        "vlnse",
        "distill",
        "--ensemble",
        ensemble,
        *inputs,
        "--init",
        early,
        "--iterations",
        100,
        "--out",
        out,
    )
    [student] = load_members(read_ensemble_file(out / "student.json").members)
    [start] = teacher_of(tmp_path, early).members
    split, features = load_split(world.data, "val_unseen"), open_features(world.features)
    after, first = (
        evaluate(torch_ensemble([each]), split, features).metrics()["sr"] for each in (student, start)
    )
    assert after > first + 15
    assert student.history.trained_on == start.history.trained_on
    assert (
        student.history.selected_on is None
    )  # nothing says on which buildings the teacher's members were chosen


def test_only_snapshots_of_one_run_are_averaged_for_the_student(world, trained_run, tmp_path):
    def first_weights(*snapshots):
        teacher = teacher_of(tmp_path, *snapshots)
        setup = set_up(distillation_config(teacher, {}), world.data, open_features(world.features), teacher)
        return setup.fresh_policy(0)[0].view.weight, [each.policy.view.weight for each in teacher.members]

    early, *_, late = snapshots_of(trained_run)
    own, theirs = first_weights(early, late)
    torch.testing.assert_close(own, sum(theirs) / 2)
    stranger = brief_run(world, tmp_path / "other", "train_split=train", "seed=5")[-1]
    own, theirs = first_weights(stranger, late)
    assert torch.equal(own, theirs[1])
    own, theirs = first_weights(*brief_run(world, tmp_path / "restarted", "snapshots=restart"))
    assert any(torch.equal(own, each) for each in theirs)


def test_a_run_is_known_by_its_record_and_not_by_its_folder(world, tmp_path, capsys):
    first, second = brief_run(world, tmp_path / "run")[-2:]
    copied = shutil.copy(second, tmp_path)
    stranger = shutil.copy(brief_run(world, tmp_path / "other", "seed=5")[-1], first.with_name("stranger"))
    for other, warned in [(copied, False), (stranger, True)]:
        ensemble = write_ensemble(tmp_path, str(first), str(other))
        average(ensemble)
        assert ("different runs" in capsys.readouterr().err) == warned
        brief_setup(world, f"init={ensemble}")
        assert ("different runs" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("count", [1, 2])
def test_the_members_are_loaded_once(world, trained_run, tmp_path, monkeypatch, count):
    loaded, load = [], snapshot_files.load_file
    monkeypatch.setattr(snapshot_files, "load_file", lambda path: loaded.append(path) or load(path))
    teacher = teacher_of(tmp_path, *(snapshots := snapshots_of(trained_run)[:count]))
    assert set_up(distillation_config(teacher, {}), world.data, open_features(world.features), teacher).origin
    assert loaded == snapshots


def test_the_student_takes_the_members_recipe_and_keeps_to_one_teacher(world, trained_run, tmp_path):
    early, *_, late = snapshots_of(trained_run)
    teacher = teacher_of(tmp_path, early, late)
    config = distillation_config(teacher, {})
    assert config.preset == "tiny"
    assert distillation_config(teacher, {"preset": "small"}).init is None
    assert config.val_split == teacher.members[1].history.notes["config"]["val_split"]

    rest = (
        {"iterations": 2},
        world.data,
        open_features(world.features),
        tmp_path / "run",
        torch.device("cpu"),
        Group(),
    )
    [student] = read_ensemble_file(distill(teacher, *rest)).members
    [snapshot] = snapshots_of(tmp_path / "run")
    assert snapshot.samefile(student.path) and student.sha256 == sha256(snapshot) != sha256(late)
    written = snapshot.stat().st_mtime_ns
    distill(teacher, *rest)
    assert snapshot.stat().st_mtime_ns == written  # a finished run is not trained again
    with pytest.raises(InputError, match="content of the ensemble"):
        distill(teacher_of(tmp_path, late, late), *rest)
    with pytest.raises(InputError, match="vlnse distill"):
        brief_setup(world, "distillation_weight=1")


def test_training_from_an_ensemble_keeps_the_buildings_that_chose_it(world, trained_run, tmp_path):
    listed = read_ensemble_file(write_ensemble(tmp_path, *map(str, snapshots_of(trained_run)[-2:])))
    pinned = [entry.model_copy(update={"sha256": sha256(Path(entry.path))}) for entry in listed.members]
    write_ensemble_file(
        chosen := tmp_path / "chosen.json", EnsembleFile(members=pinned).recording_choice(["far"])
    )
    run("vlnse", *train_arguments(world, tmp_path / "run"), "--init", chosen)
    assert "far" in read_header(snapshots_of(tmp_path / "run")[-1]).history.selected_on


def test_distilling_again_keeps_the_students_calibration(world, trained_run, tmp_path):
    teacher, features = teacher_of(tmp_path, snapshots_of(trained_run)[0]), open_features(world.features)
    settings = {"iterations": 1, "train_split": "val_seen", "val_split": "val_unseen:a"}
    arguments = teacher, settings, world.data, features, tmp_path / "student", torch.device("cpu"), Group()
    give_calibration(distill(*arguments))
    assert read_ensemble_file(distill(*arguments)).valid_calibration()
