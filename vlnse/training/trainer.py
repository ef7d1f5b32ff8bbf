"""Training a policy: its batches, its validation and its snapshots."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.evaluation.local import evaluate
from vlnse.members.member import Member
from vlnse.members.snapshot import save_snapshot, snapshot_path, snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.training import run_folder, schedule
from vlnse.training.config import TrainConfig
from vlnse.training.exportable import why_not_exportable
from vlnse.training.learner import Learner
from vlnse.training.loop import Trainer
from vlnse.training.rollout import RolloutBatch, most_steps
from vlnse.training.run_folder import Validation
from vlnse.training.setup import Setup
from vlnse.training.speaker_trainer import finished_speaker
from vlnse.training.tasks import TaskStream
from vlnse.world.features import check_features
from vlnse.world.metrics import summarise


def train(setup: Setup, run: Path, device: torch.device, group: Group) -> list[Path]:
    """Train, or resume, to the end. Returns the snapshots."""
    if setup.config.batch % group.size:
        raise InputError(f"batch ({setup.config.batch}) must be a multiple of the {group.size} processes.")
    trainer = PolicyTrainer(setup, run, device, group)  # wrong settings show before any write
    if not (run / run_folder.RECORD).exists():  # a run that has begun must be able to end
        setup.check_frozen(trainer.learner.policy)
    trainer.train(setup.record())
    return snapshots_of(run)


class PolicyTrainer(Trainer[TrainConfig]):
    def __init__(self, setup: Setup, run: Path, device: torch.device, group: Group):
        super().__init__(setup.config, run, group)
        self.setup, self.device = setup, device
        policy, self.origin_report = setup.fresh_policy(self._seed())
        self.learner = Learner(self.config, policy, device, group, setup.teacher)
        if setup.teacher:
            setup.teacher.move_to(device)
        self.streams = [
            TaskStream(split, setup.tokenizer, self.config, bool(setup.guidance), index)
            for index, split in enumerate(setup.splits)
        ]
        self.speaker = None
        if self.config.speaker:
            vocab = Path(self.config.vocab) if self.config.vocab else None
            self.speaker = finished_speaker(Path(self.config.speaker), vocab)
            self.speaker.network.to(device)
            check_features(self.speaker.features, setup.features, setup.splits[-1])

    def introduce(self) -> None:
        model, guidance = self.learner.policy.config, self.setup.guidance
        size = sum(weight.numel() for weight in self.learner.policy.parameters())
        note(
            f"{self.config.arch}: {size:,} weights on {self.device}, at most {model.max_tokens} tokens "
            f"and {model.max_moves} moves." + (f" Sub-instructions: {guidance}." if guidance else "")
        )
        note("\n".join(self.origin_report))
        if reason := why_not_exportable(self._member()):
            note(
                f"`vlnse-export` will refuse this run's snapshots: {reason}\nTraining goes on. You "
                "can still evaluate and search them, and serve them with `vlnse-server --ensemble`."
            )

    def learn(self, iteration: int, rate: float) -> dict[str, float]:
        self._restart_if_due(iteration)
        return self.learner.learn(self.draw_batch(iteration), self.setup.features, rate)

    def draw_batch(self, iteration: int) -> RolloutBatch:
        """This process's share of an iteration."""
        config, group = self.config, self.group
        ratio = config.augmented_ratio * (len(self.streams) - 1)
        cycle, place = divmod(iteration - 1, 1 + ratio)
        source, turn = (1, cycle * ratio + place - 1) if place else (0, cycle)
        rollouts = [False] * bool(config.imitation_weight) + [True] * config.samples
        count, share = len(rollouts) * config.batch, slice(group.rank, None, group.size)
        draws = np.random.default_rng(self._seed(iteration)).random((count, most_steps(self.learner.policy)))
        torch.manual_seed(self._seed(iteration, group.rank + 1))  # for dropout
        tasks, channels, features = self.streams[source].batch(turn, count)[share], None, self.setup.features
        if source and (config.environmental_dropout or self.speaker):
            channels = torch.nn.functional.dropout(
                torch.ones(len(tasks), features.width), config.feature_dropout
            )
        if source and self.speaker:
            texts = self.speaker.describe([(task.graph, task.episode) for task in tasks], features, channels)
            tasks = list(map(self.streams[source].retold, tasks, texts))
        return RolloutBatch(
            tasks=tasks,
            sampled=np.repeat(rollouts, config.batch)[share],
            draws=draws[share],
            feature_dropout=config.feature_dropout,
            channels=channels,
            end_at_goal=config.end_at_goal,
            max_objects=config.max_objects,
        )

    def validate(self) -> dict[str, float]:
        setup = self.setup
        share = setup.validation.subset(setup.validation.episodes[self.group.rank :: self.group.size])
        own = evaluate(torch_ensemble([self._member()], device=self.device), share, setup.features).scores()
        metrics = summarise([scores for part in self.group.gather(own) for scores in part])
        self.say(
            f"Iteration {self.done}, {setup.validation.name}: "
            f"success {metrics['sr']:.1f}%, SPL {metrics['spl']:.1f}%"
            + (f", RGS {metrics['rgs']:.1f}%" if "rgs" in metrics else "")
        )
        return metrics

    def merit(self, metrics: dict[str, float]) -> tuple[float, ...]:
        return sum(metrics[name] for name in self.config.best_by.split("+")), metrics["sr"], metrics["spl"]

    def weights(self) -> dict[str, Tensor]:
        return self.learner.policy.state_dict()

    def write_best(self, best: Validation, weights: dict[str, Tensor]) -> None:
        period, policy = schedule.period_of(self.config, self.done), copy.deepcopy(self.learner.policy)
        policy.load_state_dict(weights)
        history = self.setup.history().model_copy(update=best.model_dump() | {"period": period})
        member = Member(self.run.name, policy, self.setup.tokenizer, self.setup.features.identity, history)
        save_snapshot(snapshot_path(self.run, period), member)

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.learner.restore(tensors)

    def _seed(self, iteration: int = 0, use: int = 0) -> int:
        return int(np.random.SeedSequence([self.config.seed, iteration, use]).generate_state(1)[0])

    def _restart_if_due(self, iteration: int) -> None:
        if (
            self.config.snapshots == "restart"
            and iteration > 1
            and schedule.ends_period(self.config, iteration - 1)
        ):
            policy, _ = self.setup.fresh_policy(self._seed(iteration))
            self.learner = Learner(self.config, policy, self.device, self.group, self.setup.teacher)

    def _member(self) -> Member:
        return Member("training", self.learner.policy, self.setup.tokenizer, self.setup.features.identity)
