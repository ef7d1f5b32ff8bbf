"""The training loop: it resumes, logs, validates, keeps each period's best, and saves."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Generic

from torch import Tensor

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.terminal import note, progress
from vlnse.training import run_folder, schedule
from vlnse.training.board import Board
from vlnse.training.optimizer import part_of
from vlnse.training.run_folder import Config, Progress, RunRecord, Validation

LOG_EVERY = 20  # iterations


class Trainer(ABC, Generic[Config]):
    """A subclass says how its model learns, and how it is judged and stored."""

    def __init__(self, config: Config, run: Path, group: Group):
        self.config, self.run, self.group = config, run, group
        self.done = 0  # iterations
        self.best: Validation | None = None  # of the period under way
        self.best_weights: dict[str, Tensor] = {}

    @abstractmethod
    def learn(self, iteration: int, rate: float) -> dict[str, float]:
        """Take a step, and give its losses. Randomness comes from `iteration`, so that resuming is exact."""

    @abstractmethod
    def validate(self) -> dict[str, float]: ...

    @abstractmethod
    def merit(self, metrics: dict[str, float]) -> tuple[float, ...]:
        """A period keeps the weights for which this is highest."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The model's own."""

    @abstractmethod
    def write_best(self, best: Validation, weights: dict[str, Tensor]) -> None:
        """At the end of a period."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that `restore` needs."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor]) -> None: ...

    @abstractmethod
    def introduce(self) -> None:
        """Tell the user what a new run is about to train."""

    def train(self, record: RunRecord[Config]) -> None:
        """Begin, or resume, and go on to the end."""
        with ExitStack() as stack:
            if self.group.is_main:
                stack.enter_context(run_folder.claim(self.run, record))
            self.group.barrier()
            self._resume()
            try:
                if self.done < self.config.iterations:
                    self._finish()
            except OSError as error:
                raise InputError(
                    f"Could not write in {self.run}: {error.strerror}. What was saved is whole. "
                    "Make room, and run the same command to resume."
                ) from None

    def say(self, message: str) -> None:
        if self.group.is_main:
            note(message)

    def _resume(self) -> None:
        saved, tensors = run_folder.load_state(self.run)
        self.done, self.best, self.best_weights = saved.iteration, saved.best, part_of(tensors, "best/")
        if len(set(self.group.gather(self.done))) > 1:
            raise InputError(
                f"The processes see different states in {self.run}. It must be on a shared disk."
            )
        if self.done == self.config.iterations:
            self.say(f"{self.run} is already finished.")
        elif self.done:
            self.restore(tensors)
            self.say(f"Resuming {self.run} after iteration {self.done}.")
        elif self.group.is_main:
            self.introduce()

    def _finish(self) -> None:
        config, main = self.config, self.group.is_main
        board = Board(self.run / "logs", self.done + 1) if main else None
        totals: Counter[str] = Counter()
        saved_at, logged = time.monotonic(), self.done
        with progress("Training", config.iterations, self.done, shown=main) as advance:
            for iteration in range(self.done + 1, config.iterations + 1):
                rate = schedule.learning_rate(config, iteration)
                totals.update(require_finite(self.learn(iteration, rate), iteration))
                self.done, ends_period = iteration, schedule.ends_period(config, iteration)
                if board and (iteration % LOG_EVERY == 0 or ends_period):
                    means = {name: total / (iteration - logged) for name, total in totals.items()}
                    board.log(iteration, "train", means | {"learning_rate": rate})
                    totals, logged = Counter(), iteration
                if validates := ends_period or iteration % config.validate_every == 0:
                    metrics = self.validate()
                    if board:
                        board.log(iteration, "validation", metrics)
                        self._keep_best(Validation(iteration=iteration, metrics=metrics), ends_period)
                if main and (validates or time.monotonic() - saved_at > config.save_every_seconds):
                    self._save_state()
                    saved_at = time.monotonic()
                advance(1)

    def _keep_best(self, latest: Validation, ends_period: bool) -> None:
        best = self.best if self.config.snapshots == "best" else None  # a cycle keeps its last weights
        if best is None or self.merit(latest.metrics) > self.merit(best.metrics):
            self.best = best = latest
            self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in self.weights().items()}
        if ends_period:
            self.write_best(best, self.best_weights)
            self.best, self.best_weights = None, {}

    def _save_state(self) -> None:
        best = {f"best/{name}": weight for name, weight in self.best_weights.items()}
        run_folder.save_state(self.run, Progress(iteration=self.done, best=self.best), self.tensors() | best)


def require_finite(terms: dict[str, float], iteration: int) -> dict[str, float]:
    if not math.isfinite(sum(terms.values())):
        found = ", ".join(f"{name} {value:.3g}" for name, value in terms.items())
        raise InputError(
            f"The loss or its gradient is not finite at iteration {iteration} ({found}). What was saved "
            "is untouched. Start a new run with a lower learning_rate, and check the features."
        )
    return terms
