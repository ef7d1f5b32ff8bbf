"""Members that navigate together: the engine behind the server, evaluation and the Python API."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.machine import usable_cores
from vlnse.ensemble.action_space import ActionSpace, Decision, best_option
from vlnse.ensemble.confidence import cut_short, signs_of, summary
from vlnse.ensemble.instruction import Instruction, read_instruction
from vlnse.ensemble.runtime import Handle, Named, Runtime, Stepped
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.ensemble.vote import probabilities, softmax, vote
from vlnse.world.objects import OBJECT_SCORES
from vlnse.world.observation import Observation, Part
from vlnse.world.text import Tokenizer

T = TypeVar("T")

USUAL_LENGTH = 64  # places on a map, or steps in a history, that few episodes pass


def size_class(length: int) -> int:
    """0 for a length up to USUAL_LENGTH, and one more for each doubling."""
    return (max(length - 1, 0) // USUAL_LENGTH).bit_length()


@dataclass(frozen=True, slots=True)
class EpisodeState:
    """Immutable: a step returns the next one, so state changes only when the caller keeps the result."""

    instruction: Instruction
    handles: tuple[Handle, ...]  # for each runtime
    space: ActionSpace
    stop_probabilities: tuple[float, ...] = ()  # at each step so far
    signs: tuple[list[float], ...] = ()  # likewise, if the ensemble is calibrated: see confidence.SIGNS
    best_objects: tuple[str | None, ...] = ()  # likewise, if members score the objects in view

    @property
    def steps(self) -> int:
        return self.space.steps


class Footprint(NamedTuple):
    """Bytes of an EpisodeState. The first two are on the device if `Ensemble.on_device`."""

    memory: int  # of the text. All states of one episode share it
    state: int  # the members' recurrent states
    shared: int  # the observations and the map


@dataclass(frozen=True, slots=True)
class Outcome:
    state: EpisodeState  # after this step
    scores: Floats  # (O + 1,), the vote: the action space's options in order, then STOP
    probabilities: Floats  # (O + 1,)
    member_scores: Floats  # (M, O + 1)
    word_scores: tuple[Floats, ...]  # for each member, (at least L,)
    confidence: float | None = None  # were there no move limit. Report the Decision's
    outputs: Mapping[str, Part] = field(default_factory=dict)  # those that members add, combined
    member_outputs: Sequence[Mapping[str, Floats]] = ()  # each member's, if there are any

    @property
    def finite(self) -> bool:
        """If not, these scores and this state must not be used. Other episodes in the batch are sound."""
        return bool(np.isfinite(self.member_scores).all()) and self.finite_outputs

    @property
    def finite_outputs(self) -> bool:
        return not self.outputs or all(np.isfinite(each.values).all() for each in self.outputs.values())

    @property
    def votes_to_stop(self) -> bool:
        return bool(best_option(self.scores) == len(self.scores) - 1)

    @property
    def named(self) -> str | None:
        """The object that stopping now would name: the best at the place where the episode would end."""
        state = self.state
        return (
            state.best_objects[state.space.end_step(state.stop_probabilities)] if state.best_objects else None
        )

    def decide(self, max_moves: int) -> Decision:
        decision = self.state.space.decide(self.scores, max_moves, self.state.stop_probabilities)
        if self.state.best_objects and decision.stop:
            decision = decision._replace(object=self.named)
        if self.confidence is None:
            return decision
        is_forced = decision.stop and not self.votes_to_stop
        return decision._replace(confidence=cut_short(self.confidence) if is_forced else self.confidence)

    def attention(self) -> Floats:
        """The members' mean attention to each of `Instruction.words`."""
        instruction = self.state.instruction
        total = np.zeros(len(instruction.words), np.float32)
        for tokens, scores in zip(instruction.tokens, self.word_scores, strict=True):
            in_text = tokens.words >= 0
            if in_text.any():
                np.add.at(total, tokens.words[in_text], softmax(scores[: len(in_text)][in_text]))
        return total / np.float32(len(instruction.tokens))

    def with_signs(self) -> "Outcome":
        own = signs_of(self.state.space, self.probabilities, self.member_scores, self.attention())
        return replace(self, state=replace(self.state, signs=(*self.state.signs, own)))

    def evidence(self) -> tuple[Doubles, bool]:
        """What a Calibration reads, after `with_signs`."""
        return summary(np.array(self.state.signs), len(self.state.instruction.words)), self.votes_to_stop


class Work(NamedTuple, Generic[T]):
    """One batch, in parts that a scheduler may run on any threads, in any order."""

    parts: list[Callable[[], Any]]  # one for each runtime
    finish: Callable[[list[Any]], list[T]]  # from the parts' results, in order, to each episode's


class Ensemble:
    """Every method may be called from several threads at once."""

    def __init__(
        self,
        spec: EnsembleSpec,
        runtimes: Sequence[Runtime],
        tokenizers: Sequence[Tokenizer],
        groups: Sequence[Sequence[int]] | None = None,
        gpu: int | None = None,
    ):
        """`groups` lists each runtime's members, which share their tokens. By default each has its own.

        `gpu` is the number of the one on which episodes' tensors stay.
        """
        self.spec, self.gpu, self.on_device = spec, gpu, gpu is not None
        self.runtimes, self.tokenizers = list(runtimes), list(tokenizers)
        self._groups = groups or [[member] for member in range(len(runtimes))]
        self._order = np.argsort(np.concatenate(self._groups)).tolist()  # from the runtimes' to the members'
        self._first_space = spec.members[0].kind.first_space
        self.keeps_history = any(r.length == "steps" for m in spec.members for r in m.ragged.values())
        self._packers: dict[str, Callable[[Sequence[ActionSpace]], Any]] = {}
        for name in {member.reads for member in spec.members}:  # members of one kind share a batch
            own = [member for member in spec.members if member.reads == name]
            self._packers[name] = partial(
                own[0].kind.batch,
                panoramas=any(member.needs_panorama for member in own),
                parts={part: each for member in own for part, each in member.parts.items()},
            )
        self._outputs = spec.outputs
        self._kinds = [runtime.backend.spec.reads for runtime in self.runtimes]
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork copies no threads

    @property
    def provider(self) -> str:
        return self.runtimes[0].backend.provider

    def tokenize(self, text: str, truncate: bool) -> Instruction:
        return read_instruction(text, self.spec.members, self.tokenizers, truncate)

    def start(self, instructions: Sequence[Instruction]) -> list[EpisodeState]:
        return self.run(self.start_work(instructions))

    def step(self, states: Sequence[EpisodeState], observations: Sequence[Observation]) -> list[Outcome]:
        spaces = [state.space.after(seen) for state, seen in zip(states, observations, strict=True)]
        return self.run(self.step_work(states, spaces))

    def start_work(self, instructions: Sequence[Instruction]) -> Work[EpisodeState]:
        def finish(handles: list[list[Handle]]) -> list[EpisodeState]:
            by_episode = zip(instructions, zip(*handles, strict=True), strict=True)
            return [EpisodeState(instruction, own, self._first_space) for instruction, own in by_episode]

        parts: list[Callable[[], Any]] = [
            partial(runtime.start, [each.tokens[group[0]].ids for each in instructions])
            for runtime, group in zip(self.runtimes, self._groups, strict=True)
        ]
        return Work(parts, finish)

    def step_work(self, states: Sequence[EpisodeState], spaces: Sequence[ActionSpace]) -> Work[Outcome]:
        """Each space is `state.space.after(observation)`, which the caller finds, as it may be refused."""
        packed = {kind: pack(spaces) for kind, pack in self._packers.items()}
        parts: list[Callable[[], Any]] = [
            partial(runtime.step, [state.handles[index] for state in states], spaces, packed[kind])
            for index, (runtime, kind) in enumerate(zip(self.runtimes, self._kinds, strict=True))
        ]
        return Work(parts, partial(self._outcomes, states, spaces))

    def footprint(self, state: EpisodeState) -> Footprint:
        held = list(zip(self.runtimes, state.handles, strict=True))
        return Footprint(
            sum(runtime.memories.nbytes(handle.memory) for runtime, handle in held),
            sum(runtime.states.nbytes(handle.state) for runtime, handle in held),
            state.space.nbytes,
        )

    def size_class(self, space: ActionSpace) -> int:
        """Only steps of one class should share a batch, which pads every map or history to the longest."""
        return size_class((space.steps if self.keeps_history else space.nodes) - 1)

    def activation_bytes(self, state: EpisodeState, length: int) -> int:
        """About what one member needs while it steps one episode with a map or history of this length."""
        most = 0
        for runtime, handle in zip(self.runtimes, state.handles, strict=True):
            # The text's KV cache, (heads, tokens, head width), shows the sizes of the member's attention.
            ragged, memory = runtime.backend.spec.ragged, handle.memory.arrays
            cache = [own for name, own in memory.items() if name in ragged and ragged[name].axis == 2]
            heads = len(cache[0]) if cache else 1
            row_bytes = runtime.memories.nbytes(handle.memory) // handle.tokens // max(len(cache), 1)
            # Attention holds four float32 grids a head. The feed-forward's rows are four times as wide.
            most = max(most, 4 * 4 * heads * length**2 + 16 * row_bytes * length)
        return most

    def member_states(self, state: EpisodeState) -> list[Named]:
        """As numpy arrays, with which `with_member_states` puts any form of these members in this state."""
        found = [
            own
            for pair in zip(self.runtimes, state.handles, strict=True)
            for own in Runtime.read_state(*pair)
        ]
        return [found[place] for place in self._order]

    def with_member_states(self, state: EpisodeState, members: Sequence[Named]) -> EpisodeState:
        handles = (
            runtime.with_state(handle, state.space, [members[member] for member in group])
            for runtime, handle, group in zip(self.runtimes, state.handles, self._groups, strict=True)
        )
        return replace(state, handles=tuple(handles))

    def _outcomes(
        self, states: Sequence[EpisodeState], spaces: Sequence[ActionSpace], stepped: list[Stepped]
    ) -> list[Outcome]:
        member_scores = np.concatenate([own.scores for own in stepped]).take(self._order, axis=0)
        attended = [member for own in stepped for member in own.word_scores]
        with np.errstate(invalid="ignore", over="ignore"):  # Outcome.finite reports these
            scores = vote(member_scores, self.spec.vote)
            chances = probabilities(scores, len(member_scores), self.spec.vote)
        handles = zip(*(own.handles for own in stepped), strict=True)
        word_scores = zip(*(attended[place] for place in self._order), strict=True)
        outcomes = []
        for row, (state, space, own, words) in enumerate(
            zip(states, spaces, handles, word_scores, strict=True)
        ):
            end = len(space.options) + 1
            stops = (*state.stop_probabilities, chances.item(row, end - 1))
            following = EpisodeState(state.instruction, own, space, stops, state.signs, state.best_objects)
            outcomes.append(
                Outcome(following, scores[row, :end], chances[row, :end], member_scores[:, row, :end], words)
            )
        if self._outputs:
            outcomes = self._with_outputs(outcomes, stepped)
        return outcomes if self.spec.calibration is None else list(map(self._with_confidence, outcomes))

    def _with_outputs(self, outcomes: list[Outcome], stepped: list[Stepped]) -> list[Outcome]:
        batches: list[Named] = [{} for _ in self.spec.members]
        for group, own in zip(self._groups, stepped, strict=True):
            for place, member in enumerate(group):
                batches[member] = {
                    name: own.outputs[name][place] for name in self.spec.members[member].outputs
                }

        def with_own(row: int, outcome: Outcome) -> Outcome:
            seen = outcome.state.space.seen
            members = [
                {name: self._outputs[name].of_episode(values[row], seen) for name, values in batch.items()}
                for batch in batches
            ]
            outputs = {
                name: output.combined([own[name] for own in members if name in own], seen)
                for name, output in self._outputs.items()
            }
            state = outcome.state
            if objects := outputs.get(OBJECT_SCORES):
                best = objects.ids[best_option(objects.values)] if objects.ids else None
                state = replace(state, best_objects=(*state.best_objects, best))
            return replace(outcome, state=state, outputs=outputs, member_outputs=members)

        return [with_own(row, outcome) for row, outcome in enumerate(outcomes)]

    def _with_confidence(self, outcome: Outcome) -> Outcome:
        assert self.spec.calibration
        if not outcome.finite:
            return outcome
        outcome = outcome.with_signs()
        return replace(outcome, confidence=float(self.spec.calibration.confidence(*outcome.evidence())))

    def run(self, work: Work[T]) -> list[T]:
        """Members run side by side. Handing a lone one to another thread would only cost time."""
        if len(work.parts) == 1:
            return work.finish([work.parts[0]()])
        if (process := os.getpid()) not in self._pools:
            self._pools[process] = ThreadPoolExecutor(min(len(self.runtimes), usable_cores()), "member")
        return work.finish([*self._pools[process].map(call, work.parts)])
