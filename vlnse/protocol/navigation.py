"""One episode on one ensemble: read a step, advance, compute, and fill the decision.

The server, `vlnse.load` and `vlnse replay` all run episodes through this. The server has its scheduler do the
computing. The others call `begin_together` and `step_together`, which do it at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlnse.base.arrays import Floats
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import EpisodeState, Outcome, Work
from vlnse.protocol import replies, requests
from vlnse.protocol.limits import Limits
from vlnse.protocol.pictures import Pictures, has_pictures
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.protocol.surroundings import Surroundings
from vlnse_client import navigator_pb2 as wire


@dataclass(slots=True)
class Step:
    """A checked observation. It keeps nothing of the request, whose memory protobuf frees only as a whole."""

    before: EpisodeState
    space: ActionSpace  # after the observation. With pictures, only once `Navigation.see` has their features
    pictures: Pictures | Surroundings | None = None
    encoded: wire.Observation | None = None  # with those features in the pictures' place


class Navigation:
    """Any method may raise Refused. Only `decide` changes the state, so a step counts once or not at all."""

    def __init__(self, start: wire.Start, loaded: LoadedEnsemble, limits: Limits) -> None:
        self.loaded, self.limits = loaded, limits
        self.instruction = requests.read_start(start, loaded, limits)
        self.started = replies.started(start, self.instruction, loaded, limits)
        self.states: list[EpisodeState] = []  # after the last step, and before it, since it may be taken back

    def begin(self, first: EpisodeState) -> None:
        self.states = [first]

    def read(self, seen: wire.Observation, number: int = 0) -> Step:
        """`number` is as in the wire's Step."""
        before = self._state_before(number)
        if has_pictures(seen):
            kind = Surroundings if self.loaded.needs_depths else Pictures
            return Step(before, before.space, kind(seen, self.loaded, self.limits))
        return Step(before, self._advance(before, seen))

    def see(self, step: Step, features: list[Floats]) -> None:
        """`features` has a row for each view of the step's pictures."""
        assert step.pictures
        step.encoded = step.pictures.encoded(features)
        step.space = self._advance(step.before, step.encoded)

    def decide(self, step: Step, outcome: Outcome, decision: wire.Decision) -> None:
        replies.fill_decision(decision, outcome, self.started)
        if step.encoded is not None:
            decision.encoded.CopyFrom(step.encoded)
        self.states = [outcome.state, step.before]

    def _advance(self, before: EpisodeState, seen: wire.Observation) -> ActionSpace:
        if self.loaded.needs_depths and before.steps and not seen.HasField("attempted"):
            raise invalid(
                "After the first step, an observation must say which option the agent set out for, with "
                "`attempted`. That is usually the last decision's candidate."
            )
        return requests.advance(before.space, requests.read_observation(seen, self.loaded, self.limits))

    def _state_before(self, number: int) -> EpisodeState:
        following = self.states[0].steps + 1
        # Past the cap each step replaces the last, which bounds the state and the length of a replay.
        number = min(number or following, self.limits.max_steps + 1)
        for state in self.states:
            if state.steps == number - 1:
                return state
        raise invalid(f"Step {number} is out of order: the next is {following}.")


def step_work(loaded: LoadedEnsemble, steps: list[Step]) -> Work[Outcome]:
    """For steps of one `Ensemble.size_class`."""
    return loaded.ensemble.step_work([each.before for each in steps], [each.space for each in steps])


def begin_together(episodes: Sequence[Navigation]) -> None:
    """They must all be on one ensemble, as for `step_together`."""
    if episodes:
        firsts = episodes[0].loaded.ensemble.start([each.instruction for each in episodes])
        for episode, first in zip(episodes, firsts, strict=True):
            episode.begin(first)


class Answer(NamedTuple):
    decision: wire.Decision
    outcome: Outcome


def step_together(
    episodes: Sequence[Navigation], observations: Sequence[wire.Observation]
) -> list[Answer | Refused]:
    """One step of each episode. Pictures are taken out of the observations."""
    answers, batches = dict[int, Answer | Refused](), defaultdict[int, dict[int, Step]](dict)
    for row, (episode, seen) in enumerate(zip(episodes, observations, strict=True)):
        try:
            step = episode.read(seen)
            if step.pictures:
                episode.see(step, step.pictures.encode())
            batches[episode.loaded.ensemble.size_class(step.space)][row] = step
        except Refused as refusal:
            answers[row] = refusal
    for batch in batches.values():
        loaded = episodes[0].loaded
        outcomes = loaded.ensemble.run(step_work(loaded, list(batch.values())))
        for (row, step), outcome in zip(batch.items(), outcomes, strict=True):
            try:
                episodes[row].decide(step, outcome, decision := wire.Decision())
                answers[row] = Answer(decision, outcome)
            except Refused as refusal:
                answers[row] = refusal
    return [answers[row] for row in range(len(episodes))]
