"""One member learns from an ensemble: a training run whose only loss is the teacher's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vlnse.base.distributed import Group
from vlnse.base.files import sha256
from vlnse.members.averaging import of_one_run, why_not_averageable
from vlnse.members.ensemble_file import SETTINGS, EnsembleFile, MemberEntry, write_chosen
from vlnse.training.config import TrainConfig, merged, resolve_config
from vlnse.training.setup import set_up
from vlnse.training.teacher import Teacher
from vlnse.training.trainer import train
from vlnse.world.features import ViewFeatures

STUDENT = "student.json"
_ONLY_THE_TEACHER = {
    "distillation_weight": 1.0,
    "imitation_weight": 0.0,
    "a2c_weight": 0.0,
    "correction_weight": 0.0,
    "attention_weight": 0.0,
    "feature_dropout": 0.0,
    "final_rate": 0.0,
    "periods": 1,
}
_AS_THE_MEMBER = ("preset", "train_split", "val_split", "language")


def distill(
    teacher: Teacher,
    chosen: Mapping[str, Any],
    data: Path,
    features: ViewFeatures,
    run: Path,
    device: torch.device,
    group: Group,
) -> Path | None:
    """Train, or resume. The main process gets an ensemble file that lists the student alone."""
    setup = set_up(distillation_config(teacher, chosen), data, features, teacher)
    snapshots = train(setup, run, device, group)
    if not group.is_main:
        return None
    student = MemberEntry(path=str(snapshots[-1].absolute()), sha256=sha256(snapshots[-1]))
    # No choice made this list. The student's own history holds the teacher's buildings.
    write_chosen(run / STUDENT, EnsembleFile(members=[student]).recording_choice([]))
    return run / STUDENT


def distillation_config(teacher: Teacher, chosen: Mapping[str, Any]) -> TrainConfig:
    """By default the student goes on from the members' average, or else from the one that validated best."""
    best = max(range(len(teacher.members)), key=lambda i: teacher.members[i].history.metrics.get("sr", 0))
    member = teacher.members[best]
    recorded = member.history.notes.get("config")
    inherited = {name: recorded[name] for name in _AS_THE_MEMBER} if isinstance(recorded, dict) else {}
    settings = {"arch": member.policy.arch, "preset": "paper", **inherited}
    entry = teacher.file.members[best]
    # Another architecture or preset asks for another model, whose sizes the member's must not replace.
    if "init" not in chosen and all(
        chosen.get(name) in (None, settings[name]) for name in ("arch", "preset")
    ):
        settings |= {"init": entry.path, "vocab": entry.vocab}
        settings["model"] = entry.model_dump(include=SETTINGS - {"arch"}, exclude_none=True)
        if _can_start_from_average(teacher):
            # It starts near the ensemble, and the full rate would take it away again.
            rate = resolve_config(settings).learning_rate / 2
            settings |= {"init": str(teacher.path), "learning_rate": rate}
    return resolve_config(merged(settings, _ONLY_THE_TEACHER, chosen))


def _can_start_from_average(teacher: Teacher) -> bool:
    first, *others = teacher.members
    paths, histories = (
        [entry.path for entry in teacher.file.members],
        [each.history for each in teacher.members],
    )
    alike = not any(why_not_averageable(first, other) for other in others)
    return bool(others) and alike and of_one_run(paths, histories)
