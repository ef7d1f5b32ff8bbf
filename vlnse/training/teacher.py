"""An ensemble that tells a student how it would have scored each step of the student's own walks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vlnse.base.arrays import Floats
from vlnse.base.files import key_of
from vlnse.ensemble.vote import probabilities
from vlnse.evaluation.walks import instruction_text
from vlnse.members.averaging import average_of
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import ensemble_spec, joint_history, load_members
from vlnse.members.member import Member
from vlnse.runtimes.choice import torch_ensemble
from vlnse.training.rollout import Rollout, RolloutBatch
from vlnse.world.objects import OBJECT_SCORES


class Taught(NamedTuple):
    """An ensemble's probabilities at a rollout's S steps. They are zeros at steps that were not sampled."""

    moves: Floats  # (S, most options + 1). The likeliest is the ensemble's own
    objects: Floats  # (S, most objects), if both it and its student score objects


class Teacher:
    def __init__(self, ensemble_file: Path):
        self.path, file = ensemble_file.absolute(), read_ensemble_file(ensemble_file)
        self.file, self.members = file, load_members(file.members)
        self.spec = ensemble_spec(self.members, file.vote)
        self.history = joint_history(file, self.members)
        self.digest = key_of(file.vote, *(entry.digest() for entry in file.members))
        self.move_to(torch.device("cpu"))

    def member_at(self, path: Path) -> Member | None:
        """The member that is loaded from `path`, or their average if that is the ensemble's own file."""
        if path.resolve() == self.path.resolve():
            return average_of(self.file, self.members)
        listed = zip(self.file.members, self.members, strict=True)
        return next(
            (member for entry, member in listed if Path(entry.path).resolve() == path.resolve()), None
        )

    def move_to(self, device: torch.device) -> None:
        self._ensemble = torch_ensemble(self.members, self.spec.vote, device)

    def probabilities(self, batch: RolloutBatch, rollout: Rollout) -> Taught:
        ensemble, rows = self._ensemble, np.flatnonzero(batch.sampled).tolist()
        firsts = np.searchsorted(rollout.episodes, np.arange(len(batch.tasks)))
        targets = np.zeros(rollout.scores.shape, np.float32)
        width = 0 if rollout.object_scores is None else rollout.object_scores.shape[1]
        objects = np.zeros((len(targets), width), np.float32)
        texts = [ensemble.tokenize(instruction_text(batch.tasks[row].episode), truncate=True) for row in rows]
        live = dict(zip(rows, ensemble.start(texts), strict=True))
        while live:
            spaces = [rollout.spaces[row][state.steps] for row, state in live.items()]
            outcomes = dict(
                zip(live, ensemble.run(ensemble.step_work([*live.values()], spaces)), strict=True)
            )
            for row, outcome in outcomes.items():
                step, scored = firsts[row] + live[row].steps, outcome.outputs.get(OBJECT_SCORES)
                targets[step, : len(outcome.probabilities)] = outcome.probabilities
                if width and scored and scored.ids:
                    objects[step, : len(scored.ids)] = probabilities(scored.values, len(self.members), "sum")
            live = {row: o.state for row, o in outcomes.items() if o.state.steps < len(rollout.spaces[row])}
        return Taught(targets, objects)
