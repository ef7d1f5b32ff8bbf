"""The ensemble engine behind the server, evaluation and search."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeVar

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.ensemble.runtime import Handle, Runtime
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.ensemble.vote import softmax, vote
from vlnse.world.observation import Observation, pack_observations
from vlnse.world.text import Tokenizer, Tokens

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    tokens: tuple[Tokens, ...]  # for each member

    @property
    def truncated(self) -> bool:
        return any(tokens.truncated for tokens in self.tokens)

    @property
    def length(self) -> int:
        return max(len(tokens.ids) for tokens in self.tokens)

    @property
    def words(self) -> list[str]:
        return self.text.split()


@dataclass(frozen=True, slots=True)
class EpisodeState:
    """Immutable: a step returns the next one, so state changes only when the caller keeps the result."""

    instruction: Instruction
    handles: tuple[Handle, ...]  # for each runtime

    @property
    def steps(self) -> int:
        return self.handles[0].steps

    @property
    def nbytes(self) -> int:
        return sum(handle.nbytes for handle in self.handles)


@dataclass(frozen=True, slots=True)
class Outcome:
    state: EpisodeState  # after this step
    scores: Floats  # (C + 1,), the vote: the candidates in order, then STOP
    member_scores: Floats  # (M, C + 1)
    word_scores: tuple[Floats, ...]  # for each member, (at least L,)

    @property
    def finite(self) -> bool:
        """If not, these scores and this state must not be used. Other episodes in the batch are sound."""
        return bool(np.isfinite(self.member_scores).all())

    def attention(self) -> Floats:
        """The members' mean attention to each of `Instruction.words`."""
        instruction = self.state.instruction
        total = np.zeros(len(instruction.words), np.float32)
        for tokens, scores in zip(instruction.tokens, self.word_scores, strict=True):
            in_text = tokens.words >= 0
            if in_text.any():
                np.add.at(total, tokens.words[in_text], softmax(scores[: len(in_text)][in_text]))
        return total / np.float32(len(instruction.tokens))


class Seat(NamedTuple):
    """Where a member runs."""

    runtime: int
    place: int | EllipsisType = ...  # in a runtime that stacks several, on the first axis of its scores


class Ensemble:
    """Members that navigate together. Every method may be called from several threads at once."""

    def __init__(
        self,
        spec: EnsembleSpec,
        runtimes: Sequence[Runtime],
        tokenizers: Sequence[Tokenizer],
        seats: Sequence[Seat] | None = None,
    ):
        """By default each member has a runtime to itself. Those that share one also share their tokens."""
        self.spec = spec
        self.runtimes = list(runtimes)
        self.tokenizers = list(tokenizers)
        self._seats = list(seats or map(Seat, range(len(runtimes))))
        self._readers = {seat.runtime: member for member, seat in enumerate(self._seats)}
        self._pool = ThreadPoolExecutor(self.workers, "member")

    @property
    def workers(self) -> int:
        """How many members run side by side."""
        return min(len(self.runtimes), usable_cores())

    @property
    def provider(self) -> str:
        return self.runtimes[0].provider

    def tokenize(self, text: str, truncate: bool) -> Instruction:
        if not text.strip():
            raise InputError("The instruction is blank.")
        tokens = tuple(
            tokenizer.encode(text, member.max_tokens)
            for tokenizer, member in zip(self.tokenizers, self.spec.members, strict=True)
        )
        for own, member in zip(tokens, self.spec.members, strict=True):
            if own.truncated and not truncate:
                raise InputError(
                    f"The instruction has {own.full_length} tokens, and the members were trained for "
                    f"{member.max_tokens}. Cutting it loses its end, which is where the goal is. "
                    "Shorten it, or pass truncate=True."
                )
        return Instruction(text, tokens)

    def start(self, instructions: Sequence[Instruction], pool: Executor | None = None) -> list[EpisodeState]:
        """Encode a batch. `pool` runs the members, for callers that keep starts on threads of their own."""
        handles = self._each_member(
            lambda index, runtime: runtime.start(
                [each.tokens[self._readers[index]].ids for each in instructions]
            ),
            pool,
        )
        return [
            EpisodeState(instruction, own)
            for instruction, own in zip(instructions, zip(*handles, strict=True), strict=True)
        ]

    def step(
        self,
        states: Sequence[EpisodeState],
        observations: Sequence[Observation],
        pool: Executor | None = None,
    ) -> list[Outcome]:
        batch = pack_observations(observations, self.spec.needs_panorama)
        stepped = self._each_member(
            lambda index, runtime: runtime.step([state.handles[index] for state in states], batch), pool
        )
        member_scores = np.array([stepped[runtime].scores[place] for runtime, place in self._seats])
        member_scores = np.where(batch.mask, member_scores, np.float32(-np.inf))
        attended = [stepped[runtime].word_scores[place] for runtime, place in self._seats]
        with np.errstate(invalid="ignore", over="ignore"):  # Outcome.finite reports these
            scores = vote(member_scores, self.spec.vote)
        outcomes = []
        for row, (state, seen) in enumerate(zip(states, observations, strict=True)):
            end = len(seen.features) + 1
            following = EpisodeState(state.instruction, tuple(own.handles[row] for own in stepped))
            word_scores = tuple(own[row] for own in attended)
            outcomes.append(Outcome(following, scores[row, :end], member_scores[:, row, :end], word_scores))
        return outcomes

    def _each_member(self, work: Callable[[int, Runtime], T], pool: Executor | None) -> list[T]:
        if len(self.runtimes) == 1:  # handing a lone member to another thread only costs time
            return [work(0, self.runtimes[0])]
        return list((pool or self._pool).map(work, range(len(self.runtimes)), self.runtimes))
