"""An episode that outlives its streams: when one breaks, it is replayed on another."""

from __future__ import annotations

import threading
import time

from vlnse_client import navigator_pb2 as wire
from vlnse_client.answers import Decision, decode_decision
from vlnse_client.episode_id import episode_id_or_new
from vlnse_client.episode_stream import START, EpisodeStream
from vlnse_client.errors import (
    BundleMismatch,
    DeadlineExceeded,
    InvalidInput,
    Unavailable,
    UsageError,
    VlnseError,
    from_refusal,
)
from vlnse_client.observation import Observation, encode_step, has_pictures
from vlnse_client.security import is_on
from vlnse_client.transport import WAIT_SECONDS, Transport
from vlnse_client.tries import Tries

MAX_START_BYTES = 2**20
MAX_ABANDONED = 2  # steps that raised and are still unanswered; past this, the next waits for them
SMALLER = " Send pictures as JPEG, or scale them down."
NO_ENCODER = " This episode's bundle has no picture encoder, so it takes no pictures at all."


class EpisodeBase:
    id: str  # in the server's log and recordings. It stays the same on every replica
    bundle: str  # the id of the bundle that it now runs on
    truncated: bool  # whether the instruction lost its end
    unknown_words: list[str]  # of the instruction, that some member does not know
    unfamiliar: str | None  # why the instruction would have been refused without `allow_unfamiliar`
    max_moves: int
    steps = 0  # that gave a decision
    replays = 0

    def __init__(
        self,
        transport: Transport,
        instruction: str,
        truncate: bool,
        max_moves: int | None,
        bundle: str | None,
        attention: bool,
        wait: bool,
        timeout: float | None,
        allow_unfamiliar: bool,
        episode_id: str | None,
    ) -> None:
        self._start = encode_start(
            instruction, truncate, max_moves, bundle, attention, allow_unfamiliar, episode_id
        )
        self.id, self._start.sends_pieces = self._start.episode_id, True
        self._start.model = transport.model
        self._home = wire.Started()  # of the stream that gave the last decision, or else of the first
        self._transport = transport
        self._wait = is_on("wait", wait)
        self._start_timeout = WAIT_SECONDS if self._wait and timeout is None else timeout
        self._stream: EpisodeStream | None = None
        self._history: list[tuple[int, bytes]] = []  # tag and request of each step that gave a decision
        self._tag = START
        self._chosen: str | None = None  # the last decision's candidate, where observations must name it
        self._stepping = threading.Lock()
        self._begun = self._closed = False

    async def _begin(self) -> None:
        try:
            _check_size(self._start.ByteSize(), MAX_START_BYTES)
            await self._exchange(START, b"", self._transport.deadline(self._start_timeout))
        except BaseException as error:
            if isinstance(error, VlnseError):
                error.episode_id = self.id
            self._drop()
            raise

    async def _step(self, observation: Observation, timeout: float | None) -> Decision:
        if not self._stepping.acquire(blocking=False):
            raise UsageError("This episode is already in a step. Steps of one episode must not overlap.")
        try:
            began, deadline = time.monotonic(), self._transport.deadline(timeout)
            self._tag += 1
            request = encode_step(observation, len(self._history) + 1, self._tag, self._chosen)
            if len(request) > (limit := self._home.max_message_bytes):
                remedy = NO_ENCODER if self._home.features_only else SMALLER
                _check_size(len(request), limit, remedy * has_pictures(observation))
            started, reply = await self._exchange(self._tag, request, deadline)
            if reply.HasField("refusal"):
                if started.bundle != self._home.bundle:
                    started, reply = await self._ask_home(request, deadline, (started, reply))
                if reply.HasField("refusal"):
                    raise from_refusal(reply.refusal.cause, reply.refusal.message)
            self._home = started
            decision = decode_decision(reply.decision, started, self.id, time.monotonic() - began)
            if decision.features is not None:  # a replay then costs no upload, decoding or encoding
                step = wire.Step(
                    number=len(self._history) + 1, tag=self._tag, observation=reply.decision.encoded
                )
                request = wire.Request(step=step).SerializeToString()
            # Only now does the step count. Otherwise the next takes its number, and replaces it.
            if len(self._history) < started.max_steps:
                self._history.append((self._tag, request))
            self.steps += 1
            self._chosen = reply.decision.candidate if started.needs_depths else None
            return decision
        except VlnseError as error:
            error.episode_id = self.id
            raise
        finally:
            self._stepping.release()

    async def _close(self) -> None:
        self._closed = True
        stream, self._stream, self._history = self._stream, None, []
        if stream is not None:
            await stream.finish()

    async def _ask_home(
        self, request: bytes, deadline: float, refused: tuple[wire.Started, wire.Reply]
    ) -> tuple[wire.Started, wire.Reply]:
        """A bundle that has just taken over refuses a step. It may only be stricter than the one before."""
        self._drop()
        self._start.bundle = self._home.bundle
        try:
            return await self._exchange(self._tag, request, deadline, patient=False)
        except VlnseError:
            return refused
        finally:
            self._start.bundle = ""  # it was not pinned, or it could not have changed bundles

    async def _exchange(
        self, tag: int, request: bytes, deadline: float, patient: bool = True
    ) -> tuple[wire.Started, wire.Reply]:
        """Get one request answered, moving from stream to stream as they fail."""
        tries: Tries | None = None
        while True:
            self._transport.check_open()
            if self._closed:
                raise UsageError("The episode is closed.")
            stream = self._stream
            if stream is None:
                tries = tries or Tries(self._transport, self._begun, self._wait, patient)
                stream = self._stream = await tries.next_stream(deadline)
                self._start.wait = tries.joins_line
                if self._begun:
                    self._start.replay.steps = len(self._history)
                stream.send(START, wire.Request(start=self._start).SerializeToString())
            try:
                return await self._converse(stream, tag, request, deadline)
            except DeadlineExceeded as error:  # the stream may be sound, and a replay on it goes on meanwhile
                if tries:
                    tries.explain(error)
                raise
            except VlnseError as error:
                self._drop()
                tries = tries or Tries(self._transport, self._begun, self._wait, patient)
                tries.failed(stream, error)

    async def _converse(
        self, stream: EpisodeStream, tag: int, request: bytes, deadline: float
    ) -> tuple[wire.Started, wire.Reply]:
        sent = tag == START
        last_kept = self._history[-1][0] if self._history else START
        while True:
            waiting = stream.unanswered
            crowded = len(waiting) > MAX_ABANDONED and waiting[-1 - MAX_ABANDONED] > last_kept
            if stream.started and not (sent or crowded):
                stream.send(tag, request)
                sent = True
            answered, reply = await stream.receive(deadline)
            if stream.started is None:
                raise Unavailable(f"{stream.address} answered a step before the start.")
            if answered == START:
                self._adopt(stream, stream.started)
            elif answered <= last_kept and reply.HasField("refusal"):
                raise BundleMismatch(
                    f"Bundle {self.bundle} cannot replay this episode. {reply.refusal.message}"
                )
            if answered == tag:
                return stream.started, reply

    def _adopt(self, stream: EpisodeStream, started: wire.Started) -> None:
        self._transport.reached = True
        self._transport.check_model(stream.address, started.model)
        self.bundle, self.truncated, self.max_moves = started.bundle, started.truncated, started.max_moves
        self.unknown_words, self.unfamiliar = started.unknown_words[:], started.unfamiliar or None
        if self._begun:
            self.replays += 1
            for tag, request in self._history:
                stream.send(tag, request)
        else:
            self._begun, self._home = True, started
            self._start.max_moves = started.max_moves  # a newer bundle may have another default
            self._start.model = started.model  # the server may have gained another since
            self._start.replay.features_identity = started.features_identity

    def _drop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.cancel()


def encode_start(
    instruction: str,
    truncate: bool,
    max_moves: int | None,
    bundle: str | None,
    attention: bool,
    allow_unfamiliar: bool,
    episode_id: str | None,
) -> wire.Start:
    if max_moves is not None and max_moves < 1:
        raise InvalidInput(f"max_moves must be at least 1, not {max_moves}.")
    try:
        return wire.Start(
            instruction=instruction,
            truncate=is_on("truncate", truncate),
            max_moves=max_moves or 0,
            bundle=bundle or "",
            attention=is_on("attention", attention),
            allow_unfamiliar=is_on("allow_unfamiliar", allow_unfamiliar),
            episode_id=episode_id_or_new(episode_id),
        )
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"The instruction and bundle must be text, and max_moves a whole number: {error}"
        ) from None


def _check_size(size: int, limit: int, remedy: str = "") -> None:
    """The server would end the stream over it."""
    if size > limit:
        raise InvalidInput(
            f"The request is too long: it has {size} bytes, and the message size limit is {limit}.{remedy}"
        )
