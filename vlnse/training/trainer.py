"""The training loop. Each iteration's randomness comes from its number, so a resumed run is the same run."""

import copy
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.terminal import note, progress
from vlnse.evaluation.local import evaluate
from vlnse.members.member import Member
from vlnse.members.snapshot import save_snapshot, snapshot_path, snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.training import run_folder, schedule
from vlnse.training.board import Board
from vlnse.training.exportable import why_not_exportable
from vlnse.training.learner import Learner
from vlnse.training.optimizer import part_of
from vlnse.training.rollout import RolloutBatch, most_steps
from vlnse.training.run_folder import Progress, Validation
from vlnse.training.setup import Setup
from vlnse.training.speaker_run import finished_speaker
from vlnse.training.tasks import TaskStream
from vlnse.world.features import check_features
from vlnse.world.metrics import summarise

LOG_EVERY = 20  # iterations


def train(setup: Setup, run: Path, device: torch.device, group: Group) -> list[Path]:
    """Train, or resume, to the end. Returns the snapshots."""
    if setup.config.batch % group.size:
        raise InputError(f"batch ({setup.config.batch}) must be a multiple of the {group.size} processes.")
    trainer = Trainer(setup, run, device, group)  # whatever is wrong with the settings shows before any write
    if not (run / run_folder.RECORD).exists():  # a run that has begun must be able to end
        setup.check_frozen(trainer.learner.policy)
    with ExitStack() as stack:
        if group.is_main:
            stack.enter_context(run_folder.claim(run, setup.record()))
        group.barrier()
        trainer.resume()
        try:
            trainer.finish()
        except OSError as error:
            raise InputError(
                f"Could not write in {run}: {error.strerror}. What was saved is whole. "
                "Make room, and run the same command to resume."
            ) from None
    return snapshots_of(run)


class Trainer:
    def __init__(self, setup: Setup, run: Path, device: torch.device, group: Group):
        self.setup, self.config, self.run, self.device, self.group = setup, setup.config, run, device, group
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
        self.done = 0  # iterations
        self.best: Validation | None = None  # of the period under way
        self.best_weights: dict[str, Tensor] = {}

    def resume(self) -> None:
        saved, tensors = run_folder.load_state(self.run)
        self.done, self.best, self.best_weights = saved.iteration, saved.best, part_of(tensors, "best/")
        if len(set(self.group.gather(self.done))) > 1:
            raise InputError(
                f"The processes see different states in {self.run}. It must be on a shared disk."
            )
        if self.done == self.config.iterations:
            self._say(f"{self.run} is already finished.")
        elif self.done:
            self.learner.restore(tensors)
            self._say(f"Resuming {self.run} after iteration {self.done}.")
        else:
            model, guidance = self.learner.policy.config, self.setup.guidance
            size = sum(weight.numel() for weight in self.learner.policy.parameters())
            self._say(
                f"{self.config.arch}: {size:,} weights on {self.device}, at most {model.max_tokens} tokens "
                f"and {model.max_moves} moves." + (f" Sub-instructions: {guidance}." if guidance else "")
            )
            self._say("\n".join(self.origin_report))
            if self.group.is_main and (reason := why_not_exportable(self._member())):
                note(
                    f"`vlnse-export` will refuse this run's snapshots: {reason}\nTraining goes on. You "
                    "can still evaluate and search them, and serve them with `vlnse-server --ensemble`."
                )

    def finish(self) -> None:
        config, main = self.config, self.group.is_main
        if self.done == config.iterations:
            return
        board = Board(self.run / "logs", self.done + 1) if main else None
        totals: Counter[str] = Counter()
        saved_at, logged = time.monotonic(), self.done
        with progress("Training", config.iterations, self.done, shown=main) as advance:
            for iteration in range(self.done + 1, config.iterations + 1):
                rate = schedule.learning_rate(config, iteration)
                self._restart_if_due(iteration)
                totals.update(
                    self.learner.learn(self.draw_batch(iteration), self.setup.features, rate, iteration)
                )
                self.done, ends_period = iteration, schedule.ends_period(config, iteration)
                if board and (iteration % LOG_EVERY == 0 or ends_period):
                    means = {name: total / (iteration - logged) for name, total in totals.items()}
                    board.log(iteration, "train", means | {"learning_rate": rate})
                    totals, logged = Counter(), iteration
                if validates := ends_period or iteration % config.validate_every == 0:
                    metrics = self._validate()
                    if board:
                        board.log(iteration, "validation", metrics)
                        self._keep_best(Validation(iteration=iteration, metrics=metrics), ends_period)
                if main and (validates or time.monotonic() - saved_at > config.save_every_seconds):
                    self._save_state()
                    saved_at = time.monotonic()
                advance(1)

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
        )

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

    def _validate(self) -> dict[str, float]:
        setup = self.setup
        share = setup.validation.subset(setup.validation.episodes[self.group.rank :: self.group.size])
        own = evaluate(torch_ensemble([self._member()], device=self.device), share, setup.features).scores()
        metrics = summarise([scores for part in self.group.gather(own) for scores in part])
        self._say(
            f"Iteration {self.done}, {setup.validation.name}: "
            f"success {metrics['sr']:.1f}%, SPL {metrics['spl']:.1f}%"
        )
        return metrics

    def _keep_best(self, latest: Validation, ends_period: bool) -> None:
        def merit(validation: Validation) -> tuple[float, ...]:
            metrics = validation.metrics
            return (
                sum(metrics[name] for name in self.config.best_by.split("+")),
                metrics["sr"],
                metrics["spl"],
            )

        if self.best is None or self.config.snapshots != "best" or merit(latest) > merit(self.best):
            weights = self.learner.policy.state_dict()
            self.best, self.best_weights = (
                latest,
                {name: weight.to("cpu", copy=True) for name, weight in weights.items()},
            )
        if ends_period:
            period = schedule.period_of(self.config, self.done)
            policy = copy.deepcopy(self.learner.policy)
            policy.load_state_dict(self.best_weights)
            history = self.setup.history().model_copy(update=self.best.model_dump() | {"period": period})
            member = Member(
                self.run.name, policy, self.setup.tokenizer, self.setup.features.identity, history
            )
            save_snapshot(snapshot_path(self.run, period), member)
            self.best, self.best_weights = None, {}

    def _save_state(self) -> None:
        best = {f"best/{name}": weight for name, weight in self.best_weights.items()}
        run_folder.save_state(
            self.run, Progress(iteration=self.done, best=self.best), self.learner.tensors() | best
        )

    def _say(self, message: str) -> None:
        if self.group.is_main:
            note(message)
