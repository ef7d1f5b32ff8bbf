"""One stream's episode: its state, and the rule that a step is applied once or not at all."""

import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn, TypeVar, TypeVarTuple

from vlnse.ensemble.engine import USUAL_LENGTH, EpisodeState, Footprint
from vlnse.protocol.limits import SMALL_REQUEST_BYTES
from vlnse.protocol.pictures import Pictures, has_pictures
from vlnse.protocol.refusals import OversizedStep, Refused, invalid
from vlnse.protocol.replies import fill_decision, started
from vlnse.protocol.requests import advance, read_observation, read_start
from vlnse.world.observation import Observation
from vlnse_client import navigator_pb2 as wire
from vlnse_server.inbox import Inbox
from vlnse_server.journal import Journal
from vlnse_server.policy import Job
from vlnse_server.replica import Replica
from vlnse_server.stream import ClientStream

PROMPT_SECONDS = 0.05  # a client that steps this soon after an answer is a simulator, not a driving robot
STEP_REFUSALS = ("invalid_input", "model_failure")  # any other ends the stream

T = TypeVar("T")
Given = TypeVarTuple("Given")


class _Step(NamedTuple):
    """A checked Step. It keeps nothing of the request, whose memory protobuf frees only as a whole."""

    tag: int
    before: EpisodeState
    seen: Observation | Pictures


class Episode:
    def __init__(self, replica: Replica, stream: ClientStream, start: wire.Start, journal: Journal) -> None:
        replica.check_admitting()
        self._replica, self._stream, self._waits, self._journal = replica, stream, start.wait, journal
        self._bundle = bundle = replica.bundles.current
        self._limits = limits = bundle.limits
        self._instruction = read_start(start, bundle.loaded, limits)
        self._started = started(start, self._instruction, bundle.loaded, limits)
        self._started.max_message_bytes = limits.max_message_bytes
        self._started.max_whole_bytes = SMALL_REQUEST_BYTES
        self._started.worker, self._started.workers = replica.worker, limits.workers
        journal.asked_to_start(start)
        self._inbox = Inbox(stream, replica.guard, limits, start.sends_pieces)
        self._reservation = bundle.reservation(self._instruction.length, start.HasField("replay"))
        self._is_expected = False  # whether a batch may be waiting for its next step
        # After the last step, and before it, since it may be taken back.
        self._states: list[tuple[EpisodeState, Footprint]] = []

    async def run(self) -> NoReturn:
        """It ends by raising StreamEnded or Refused."""
        self._bundle.episodes += 1
        answered = self._journal.answered
        try:
            await self._stream.write(answered(await self._begin()), self._limits.idle_seconds)
            while True:
                await self._stream.write(answered(await self._answer_next()), self._limits.idle_seconds)
        finally:
            self._states.clear()  # a traceback may keep this object for a while
            if self._is_expected:
                self._replica.scheduler.expect_one_fewer()
            self._bundle.episodes -= 1
            self._replica.admission.release(self._reservation)

    async def _begin(self) -> wire.Reply:
        replica, bundle, reservation = self._replica, self._bundle, self._reservation
        if turn := replica.admit(reservation, self._waits):
            await turn
        began, kind = time.monotonic(), "replay" if reservation.replay else "new"
        # Replays take turns with new episodes, so a long queue of those does not hold them up.
        job = Job(bundle.starts, kind, self._instruction.length, returns=True)
        state, _ = await self._unless_sick(
            replica.scheduler.run, job, bundle.ensemble.start_work, self._instruction
        )
        bundle.note_start(self._instruction.length, began)
        self._keep(None, state)
        replica.admission.started(reservation)
        replica.metrics.start_seconds.observe(time.monotonic() - began)
        replica.metrics.episodes[kind].inc()
        self._journal.started(self._started, bundle.loaded.spec)
        return wire.Reply(started=self._started)

    async def _answer_next(self) -> wire.Reply:
        answered_at, tag = time.monotonic(), None
        try:
            request, data = await self._inbox.receive()
            began = time.monotonic()
            if not request.HasField("step"):
                raise invalid("After the Start, every request on a stream must be a Step.")
            tag = request.step.tag
            self._journal.asked(request, data)
            step = self._read(request.step)
            del request, data
            return await self._unless_sick(self._step, step, began, began - answered_at < PROMPT_SECONDS)
        except Refused as refusal:
            tag = refusal.tag if isinstance(refusal, OversizedStep) else tag
            if tag is None or refusal.cause not in STEP_REFUSALS:
                raise
            self._journal.refused(refusal, self._states[0][0].steps + 1)
            return wire.Reply(refusal=wire.Refusal(tag=tag, cause=refusal.cause, message=str(refusal)))
        finally:
            self._inbox.release()

    async def _unless_sick(self, attempt: Callable[[*Given], Awaitable[T]], *given: *Given) -> T:
        """The episode is blamed only if it fails both before and after the bundle passes its self-check."""
        try:
            return await attempt(*given)
        except Refused as refusal:
            if refusal.cause != "model_failure":
                raise
        await self._replica.check(self._bundle)
        return await attempt(*given)

    def _read(self, step: wire.Step) -> _Step:
        seen, loaded = step.observation, self._bundle.loaded
        before = self._state_before(step.number)
        if has_pictures(seen):
            return _Step(step.tag, before, Pictures(seen, loaded, self._limits))
        return _Step(step.tag, before, read_observation(seen, loaded, self._limits))

    async def _step(self, step: _Step, began: float, prompt: bool) -> wire.Reply:
        replica, bundle, (tag, before, seen) = self._replica, self._bundle, step
        reply, seconds = wire.Reply(), replica.metrics.step_seconds
        decision = reply.decision
        if isinstance(seen, Pictures):
            decision.encoded.CopyFrom(seen.encoded(await replica.pictures.features(bundle, self, seen.sent)))
            try:
                seen = read_observation(decision.encoded, bundle.loaded, self._limits)
            except Refused:  # of the features that our own encoder gave
                await replica.check(bundle)
                raise
            seconds, prompt = replica.metrics.picture_step_seconds, False
        space = advance(before.space, seen)
        job = Job(bundle.steps[bundle.ensemble.size_class(space)], self, 1, returns=prompt)
        outcome, timing = await replica.scheduler.run(job, bundle.step_work, (before, space))
        self._is_expected = prompt

        fill_decision(decision, outcome, self._started)
        decision.tag = tag
        decision.queue_seconds, decision.compute_seconds, decision.batch_size = timing
        self._keep(before, outcome.state)
        seconds.observe(took := time.monotonic() - began)
        self._journal.decided(decision, took)
        replica.metrics.disagreement.observe(1 - decision.agreement)
        return reply

    def _keep(self, before: EpisodeState | None, after: EpisodeState) -> None:
        new = self._bundle.ensemble.footprint(after)
        states = [(after, new), *(kept for kept in self._states if kept[0] is before)]
        old = states[-1][1]  # the two share their memory of the text
        # A step that waits for its batch holds a third map, which only matters where maps are large.
        maps = new.shared + old.shared + (new.shared if after.space.nodes > USUAL_LENGTH else 0)
        charge = self._bundle.charge(new.memory + new.state + old.state, maps)
        self._replica.admission.resize(self._reservation, *charge)
        self._states = states

    def _state_before(self, number: int) -> EpisodeState:
        following = self._states[0][0].steps + 1
        # Past the cap each step replaces the last, which bounds the state and the length of a replay.
        number = min(number or following, self._limits.max_steps + 1)
        for state, _ in self._states:
            if state.steps == number - 1:
                return state
        raise invalid(f"Step {number} is out of order: the next is {following}.")
