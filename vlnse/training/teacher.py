"""An ensemble that tells a student how it would have scored each step of the student's own walks."""

from pathlib import Path

import numpy as np
import torch

from vlnse.base.arrays import Floats
from vlnse.base.files import key_of
from vlnse.ensemble.vote import softmax
from vlnse.evaluation.local import instruction_text
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import ensemble_spec, load_members
from vlnse.runtimes.choice import torch_ensemble
from vlnse.search.results import joint_history
from vlnse.training.rollout import Rollout, RolloutBatch
from vlnse.world.features import ViewFeatures
from vlnse.world.simulator import Simulator


class Teacher:
    def __init__(self, ensemble_file: Path):
        file = read_ensemble_file(ensemble_file)
        self.entries, self.members = file.members, load_members(file.members)
        self.spec = ensemble_spec(self.members, file.vote)
        self.history = joint_history(file, ensemble_file, self.members)
        self.digest = key_of(file.vote, *(entry.digest() for entry in file.members))
        self.move_to(torch.device("cpu"))

    def move_to(self, device: torch.device) -> None:
        self._ensemble = torch_ensemble(self.members, self.spec.vote, device)

    def probabilities(self, batch: RolloutBatch, rollout: Rollout, features: ViewFeatures) -> Floats:
        """(sampled steps, widest C + 1), in the rollout's order. The likeliest move is the ensemble's."""
        ensemble, tasks = self._ensemble, batch.tasks
        world = Simulator({t.graph.scan: t.graph for t in tasks}, features, [t.episode for t in tasks])
        counts = np.bincount(rollout.episodes)
        firsts = np.cumsum(counts) - counts
        targets = np.zeros(rollout.scores.shape, np.float32)

        rows = np.flatnonzero(batch.sampled).tolist()
        texts = [ensemble.tokenize(instruction_text(tasks[row].episode), truncate=True) for row in rows]
        live = dict(zip(rows, ensemble.start(texts), strict=True))
        while rows := list(live):
            for row, outcome in zip(rows, ensemble.step([*live.values()], world.observe(rows)), strict=True):
                step, scores = firsts[row] + outcome.state.steps - 1, outcome.scores
                # A sum of M scores is M times as sure of itself as one member should be.
                chances = (
                    softmax(scores / np.float32(len(self.members))) if self.spec.vote == "sum" else scores
                )
                targets[step, : len(chances)] = chances
                live[row] = outcome.state
                if outcome.state.steps == counts[row]:
                    del live[row]
                else:
                    world.move(row, rollout.actions[step])
        return targets[batch.sampled[rollout.episodes]]
