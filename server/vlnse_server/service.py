"""The Navigator service. It takes raw bytes, so that a malformed message gets a clear answer too."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from vlnse.ensemble.engine import USUAL_LENGTH, Footprint
from vlnse.protocol.errands import Question
from vlnse.protocol.limits import SMALL_REQUEST_BYTES
from vlnse.protocol.navigation import Navigation, Step
from vlnse.protocol.refusals import FULL, OversizedStep, Refused, invalid
from vlnse.protocol.replies import description
from vlnse.protocol.requests import read_request
from vlnse.protocol.surroundings import Surroundings
from vlnse_client import navigator_pb2 as wire
from vlnse_client.episode_id import ID_RULE, episode_id_or_new, is_episode_id
from vlnse_server.errands import understand
from vlnse_server.inbox import Inbox, check_size
from vlnse_server.journal import Journal
from vlnse_server.logs import log
from vlnse_server.plans import PlanCall
from vlnse_server.replica import Replica
from vlnse_server.scheduler import Job
from vlnse_server.served import ServedBundle
from vlnse_server.stream import ClientStream, StreamEnded

SERVICE: str = wire.DESCRIPTOR.services_by_name["Navigator"].full_name
PROMPT_SECONDS = 0.05  # a client that steps this soon after an answer is a simulator, not a driving robot
STEP_REFUSALS = ("invalid_input", "model_failure")  # any other ends the stream

Call = Callable[[Replica, ClientStream, Journal], Awaitable[None]]
Asked = TypeVar("Asked", bound=Message)


def navigator(replica: Replica) -> grpc.GenericRpcHandler:
    # On the wire, a unary call is a stream of one request and one reply.
    calls: dict[str, Call] = {
        "Describe": _describe,
        "ListModels": _list_models,
        "Navigate": _navigate,
        "Plan": _plan,
        "Understand": _understand,
    }
    handlers: dict[str, Any] = {
        name: grpc.stream_stream_rpc_method_handler(partial(_serve, replica, call))
        for name, call in calls.items()
    }
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


async def _serve(
    replica: Replica, call: Call, _: object, context: grpc.aio.ServicerContext[bytes, bytes]
) -> None:
    stream, refusal, others = ClientStream(context), None, []
    journal = Journal(replica, context.peer())
    replica.streams.add(stream)
    try:
        journal.client = replica.security.caller(stream).name
        await call(replica, stream, journal)
    except StreamEnded:
        pass
    except Refused as error:  # a copy, because its traceback holds the episode
        if error.cause in (*FULL, "moved", "draining", "sick"):
            # One that has outgrown this worker needs more than the last of another's room.
            others = replica.others_with_room(journal.is_replay and error.cause != "moved")
        cause = "other_worker" if others and error.cause in FULL else error.cause
        refusal = Refused(cause, str(error), error.logged)
    except Exception as error:
        log("internal_error", logging.ERROR, error, episode=journal.episode_id)
        refusal = Refused("internal", "The server failed. Its log says where.")
    finally:
        replica.streams.discard(stream)
        journal.ended(refusal)
    if refusal:
        here = wire.Ending(workers_with_room=others, worker=replica.worker, workers=replica.limits.workers)
        await stream.end(refusal, here)


async def _first_request(replica: Replica, stream: ClientStream) -> bytes:
    limits = replica.limits
    data = await stream.read(min(limits.start_seconds, limits.idle_seconds))
    check_size(len(data), replica.bundles.max_message_bytes)
    return data


async def _only_request(kind: type[Asked], replica: Replica, stream: ClientStream) -> Asked:
    try:
        return kind.FromString(await _first_request(replica, stream))
    except DecodeError:
        raise invalid(f"The message is not a {kind.DESCRIPTOR.full_name}.") from None


async def _list_models(replica: Replica, stream: ClientStream, _: Journal) -> None:
    names = replica.security.caller(stream).allowed(replica.bundles.current)
    await stream.write(wire.Models(names=names).SerializeToString(), replica.limits.start_seconds)


async def _describe(replica: Replica, stream: ClientStream, _: Journal) -> None:
    asked = (await _only_request(wire.DescribeRequest, replica, stream)).model
    bundle, told = replica.choose(asked, stream)
    limits = bundle.limits
    described = description(bundle.loaded, limits)
    own = wire.Limits(
        max_episodes=limits.workers * limits.max_episodes,
        episode_memory_bytes=limits.workers * max(replica.bundles.episode_budget, 0),
        max_queue=limits.workers * limits.max_queue,
        max_queue_seconds=limits.max_queue_seconds,
        max_message_bytes=limits.max_message_bytes,
        idle_seconds=limits.idle_seconds,
    )
    described.MergeFrom(wire.Description(limits=own, workers=limits.workers, model=told))
    await stream.write(described.SerializeToString(), limits.start_seconds)


async def _navigate(replica: Replica, stream: ClientStream, journal: Journal) -> None:
    request = read_request(await _first_request(replica, stream), replica.limits)
    if not request.HasField("start"):
        raise invalid("The first request on a stream must be a Start. A step cannot come before it.")
    call = NavigateCall(replica, stream, request.start, journal)
    del request  # it may be large, and the episode long
    await call.run()


async def _plan(replica: Replica, stream: ClientStream, journal: Journal) -> None:
    stream.is_unary = True
    request = await _only_request(wire.PlanRequest, replica, stream)
    call = PlanCall(replica, _bundle_for(request, replica, stream, journal).with_members, request, journal)
    del request  # it may be large, and the line long
    await stream.write((await call.run(stream)).SerializeToString(), replica.limits.start_seconds)


async def _understand(replica: Replica, stream: ClientStream, journal: Journal) -> None:
    stream.is_unary = True
    request = await _only_request(wire.UnderstandRequest, replica, stream)
    bundle = _bundle_for(request, replica, stream, journal)
    question, wait = Question(request, bundle.loaded, bundle.limits), request.wait
    del request
    answer = await understand(replica, bundle, question, wait, stream, journal)
    await stream.write(answer.SerializeToString(), replica.limits.start_seconds)


def _bundle_for(
    asked: wire.Start | wire.PlanRequest | wire.UnderstandRequest,
    replica: Replica,
    stream: ClientStream,
    journal: Journal,
) -> ServedBundle:
    """It also sets the request's `episode_id` and `model` to those that it is answered with."""
    if asked.episode_id and not is_episode_id(asked.episode_id):
        raise invalid(ID_RULE)
    journal.episode_id = asked.episode_id = asked.episode_id or episode_id_or_new(None)
    replica.check_admitting()
    bundle, asked.model = replica.choose(asked.model, stream)
    journal.model = bundle.model
    replica.check_admitting(bundle)
    return bundle


class NavigateCall:
    """One stream's episode. It takes a place on the server, and has the scheduler compute each step."""

    def __init__(self, replica: Replica, stream: ClientStream, start: wire.Start, journal: Journal) -> None:
        self._replica, self._stream, self._waits, self._journal = replica, stream, start.wait, journal
        self._bundle = bundle = _bundle_for(start, replica, stream, journal).with_members
        self._navigation = navigation = Navigation(start, bundle.loaded, limits := bundle.limits)
        started = navigation.started
        started.max_message_bytes, started.max_whole_bytes = limits.max_message_bytes, SMALL_REQUEST_BYTES
        started.worker, started.workers, started.model = replica.worker, limits.workers, start.model
        journal.asked_to_start(start)
        self._inbox = Inbox(stream, replica.guard, limits, start.sends_pieces)
        self._reservation = bundle.reservation(navigation.instruction.length, start.HasField("replay"))
        self._is_expected = False  # whether a batch may be waiting for its next step
        self._footprints: dict[int, Footprint] = {}  # of the navigation's states, by their steps

    async def run(self) -> NoReturn:
        """It ends by raising StreamEnded or Refused."""
        self._bundle.episodes += 1
        answered, patience = self._journal.answered, self._bundle.limits.idle_seconds
        try:
            await self._stream.write(answered(await self._begin()), patience)
            while True:
                await self._stream.write(answered(await self._answer_next()), patience)
        finally:
            self._navigation.states.clear()  # a traceback may keep this object for a while
            if self._is_expected:
                self._replica.runner.expect_one_fewer()
            self._bundle.episodes -= 1
            self._replica.admission.release(self._reservation)

    async def _begin(self) -> wire.Reply:
        replica, bundle, reservation = self._replica, self._bundle, self._reservation
        if turn := replica.admit(reservation, self._stream, self._waits):
            await turn
        began, kind = time.monotonic(), "replay" if reservation.replay else "new"
        instruction = self._navigation.instruction
        # Each client's replays and new episodes take turns, so no long queue holds up the others.
        job = Job(bundle.starts, (self._journal.client, kind), instruction.length, instruction, returns=True)
        state, _ = await replica.unless_sick(bundle, replica.runner.run, job)
        bundle.start_pace.note(instruction.length, began)
        self._navigation.begin(state)
        self._charge()
        replica.admission.started(reservation)
        bundle.metrics.start_seconds.observe(time.monotonic() - began)
        bundle.metrics.episodes[kind].inc()
        self._journal.started(self._navigation.started, bundle.loaded.spec)
        return wire.Reply(started=self._navigation.started)

    async def _answer_next(self) -> wire.Reply:
        answered_at, tag = time.monotonic(), None
        try:
            request, data = await self._inbox.receive()
            began = time.monotonic()
            if not request.HasField("step"):
                raise invalid("After the Start, every request on a stream must be a Step.")
            tag = request.step.tag
            self._journal.asked(request, data)
            step = self._navigation.read(request.step.observation, request.step.number)
            del request, data
            return await self._replica.unless_sick(
                self._bundle, self._step, step, tag, began, began - answered_at < PROMPT_SECONDS
            )
        except Refused as refusal:
            tag = refusal.tag if isinstance(refusal, OversizedStep) else tag
            if tag is None or refusal.cause not in STEP_REFUSALS:
                raise
            self._journal.refused(refusal, self._navigation.states[0].steps + 1)
            return wire.Reply(refusal=wire.Refusal(tag=tag, cause=refusal.cause, message=str(refusal)))
        finally:
            self._inbox.release()

    async def _step(self, step: Step, tag: int, began: float, prompt: bool) -> wire.Reply:
        replica, bundle, reply = self._replica, self._bundle, wire.Reply()
        decision, seconds = reply.decision, bundle.metrics.step_seconds
        if isinstance(step.pictures, Surroundings):
            await replica.pictures.sense(bundle, self, step.pictures)
        if step.pictures:
            features = await replica.pictures.features(bundle, self, step.pictures.sent)
            try:
                self._navigation.see(step, features)
            except Refused:  # perhaps of the features that our own encoder gave
                await replica.check(bundle)
                raise
            seconds, prompt = bundle.metrics.picture_step_seconds, False
        job = Job(bundle.steps[bundle.ensemble.size_class(step.space)], self, 1, step, returns=prompt)
        outcome, timing = await replica.runner.run(job)
        self._is_expected = prompt

        self._navigation.decide(step, outcome, decision)
        decision.tag = tag
        decision.queue_seconds, decision.compute_seconds, decision.batch_size = timing
        self._charge()
        seconds.observe(took := time.monotonic() - began)
        self._journal.decided(decision, took)
        bundle.metrics.disagreement.observe(1 - decision.agreement)
        return reply

    def _charge(self) -> None:
        after, before = self._navigation.states[0], self._navigation.states[-1]
        new = self._bundle.ensemble.footprint(after)
        old = self._footprints.get(before.steps, new)  # the two share their memory of the text
        self._footprints = {before.steps: old, after.steps: new}
        # A step that waits for its batch holds a third map, which only matters where maps are large.
        maps = new.shared + old.shared + (new.shared if after.space.nodes > USUAL_LENGTH else 0)
        charge = self._bundle.charge(new.memory + new.state + old.state, maps)
        self._replica.admission.resize(self._reservation, *charge)
