"""One stream's episode: its state, and the rule that a step is applied once or not at all."""

import time

from vlnse.ensemble.engine import EpisodeState
from vlnse.protocol.pictures import Pictures, has_pictures
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.replies import fill_decision, started
from vlnse.protocol.requests import advance, read_observation, read_request, read_start
from vlnse_client import navigator_pb2 as wire
from vlnse_server.admission import Place
from vlnse_server.peer import Peer
from vlnse_server.replica import Replica

WINDOW_BYTES = 128 * 1024  # that a client may send ahead on a stream, beyond the message being read
STREAM_BYTES = WINDOW_BYTES + 64 * 1024  # with gRPC's and Python's own objects


class Episode:
    def __init__(self, replica: Replica, peer: Peer, start: wire.Start) -> None:
        replica.check_admitting()
        self._replica, self._peer, self._start = replica, peer, start
        self._served = served = replica.bundles.current
        self._instruction = read_start(start, served.loaded, replica.limits)
        self._started = started(start, self._instruction, served.loaded, replica.limits)
        self._place = Place(
            STREAM_BYTES + self._instruction.length * served.bytes_per_token,
            self._instruction.length * served.seconds_per_token,
            start.HasField("replay"),
        )
        self._state_bytes = 0
        self._states: list[EpisodeState] = []  # before the last step, which may be taken back, and after it

    async def run(self) -> None:
        replica = self._replica
        self._served.episodes += 1
        try:
            reply = await self._begin()
            while (data := await self._peer.exchange(reply, replica.limits.idle_seconds)) is not None:
                request = read_request(data)
                if not request.HasField("step"):
                    raise invalid("After the Start, every request on a stream must be a Step.")
                try:
                    reply = await self._step(request.step, len(data))
                except Refused as refusal:
                    if refusal.cause == "hung":
                        raise
                    replica.note(refusal.cause)
                    answer = wire.Refusal(tag=request.step.tag, cause=refusal.cause, message=str(refusal))
                    reply = wire.Reply(refusal=answer)
        finally:
            self._states.clear()  # a traceback may keep this object for a while
            self._served.episodes -= 1
            replica.admission.release(self._place)

    async def _begin(self) -> wire.Reply:
        replica, place, instruction = self._replica, self._place, self._instruction
        if turn := replica.admission.admit(place, self._start.wait):
            await turn
        began = time.monotonic()
        state, _ = await replica.workers.starts.submit(
            self._served, instruction, instruction.length, place.replay
        )
        replica.admission.resize(place, STREAM_BYTES + sum(self._served.ensemble.footprint(state)))
        replica.admission.started(place)
        self._states = [state]
        replica.metrics.start_seconds.observe(time.monotonic() - began)
        replica.metrics.episodes["replay" if place.replay else "new"].inc()
        self._started.max_message_bytes = replica.limits.max_message_bytes
        return wire.Reply(started=self._started)

    async def _step(self, step: wire.Step, request_bytes: int) -> wire.Reply:
        replica, began = self._replica, time.monotonic()
        before = self._state_before(step.number)
        observation = step.observation
        if pictured := has_pictures(observation):
            pictures = Pictures(observation, self._served.loaded, replica.limits)
            held = (
                STREAM_BYTES
                + (self._state_bytes or sum(self._served.ensemble.footprint(before)))
                + 3 * request_bytes
            )
            replica.admission.resize(self._place, held + pictures.nbytes)
            pictures.fill_in(await replica.workers.pictures.features(self._served, pictures.sent))
        space = advance(before.space, read_observation(observation, self._served.loaded, replica.limits))
        outcome, timing = await replica.workers.steps.submit(self._served, (before, space))

        reply = wire.Reply()
        decision = reply.decision
        fill_decision(decision, outcome, self._started)
        decision.tag = step.tag
        decision.queue_seconds, decision.compute_seconds, decision.batch_size = timing
        if pictured:
            decision.encoded.CopyFrom(observation)

        old, new = map(self._served.ensemble.footprint, (before, outcome.state))
        self._state_bytes = sum(new) + old.state + old.shared  # the two share their memory of the text
        # The request is held as bytes, as a message and as arrays.
        replica.admission.resize(self._place, STREAM_BYTES + self._state_bytes + 3 * request_bytes)
        self._states = [before, outcome.state]
        (replica.metrics.picture_step_seconds if pictured else replica.metrics.step_seconds).observe(
            time.monotonic() - began
        )
        replica.metrics.disagreement.observe(1 - decision.agreement)
        return reply

    def _state_before(self, number: int) -> EpisodeState:
        following = self._states[-1].steps + 1
        # Past the cap each step replaces the last, which bounds the state and the length of a replay.
        number = min(number or following, self._replica.limits.max_steps + 1)
        for state in self._states:
            if state.steps == number - 1:
                return state
        raise invalid(f"Step {number} is out of order: the next is {following}.")
