"""One stream of an episode: it tells awaited answers from late ones, and notices silence."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Iterator

from google.protobuf.message import DecodeError
from grpc import StatusCode

from vlnse_client import navigator_pb2 as wire
from vlnse_client.errors import DeadlineExceeded, Unavailable, from_status
from vlnse_client.transport import Ended, Transport

START = 0  # the tag of the Start; those of steps count up from 1
LATE_SECONDS = 0.1  # a wait that overruns by this much shows that the caller's own process was held up
PIECES = 32  # of a large request. If it can arrive within a usual deadline, one arrives every few seconds
_CODES = {code.value[0]: code for code in StatusCode}


def _pieces(request: bytes, first_bytes: int) -> Iterator[bytes]:
    """They are made as they are sent, so that a photo is not held twice."""
    edges = [0, *range(first_bytes, len(request), max(first_bytes, len(request) // PIECES)), len(request)]
    for start, end in zip(edges, edges[1:]):
        piece = wire.Piece(request_bytes=len(request), data=request[start:end])
        yield wire.Request(piece=piece).SerializeToString()


class EpisodeStream:
    def __init__(self, transport: Transport, address: str, workers: Collection[int], refused: bool) -> None:
        self.address = address
        self.started: wire.Started | None = None
        self.ending: wire.Ending | None = None
        self.unanswered: deque[int] = deque()  # tags, rising
        self._call, self._connections, self._connection = transport.open_stream(
            address, id(self), workers, refused
        )
        self._stall_timeout = transport.stall_timeout
        # It outlives a call, so that a caller with short deadlines still leaves a stalled server.
        self._silent_since = time.monotonic()

    def send(self, tag: int, request: bytes) -> None:
        if not self.unanswered:
            self._silent_since = time.monotonic()
        self.unanswered.append(tag)
        whole = self.started.max_whole_bytes if self.started else 0
        self._call.send(_pieces(request, whole // 2) if 0 < whole < len(request) else [request])

    async def receive(self, deadline: float) -> tuple[int, wire.Reply]:
        """The next answer and its tag. Any error but DeadlineExceeded means that this stream is dead."""
        excused = False
        while True:
            now, stalled_at = time.monotonic(), self._silent_since + self._stall_timeout
            until = max(now, min(deadline, stalled_at))
            data = await self._call.receive(until - now)
            if data is None and deadline < stalled_at:
                raise DeadlineExceeded(f"{self.address} did not answer within the call's deadline.")
            if data is None and not excused and time.monotonic() > until + LATE_SECONDS:
                # This process was held up, so the request may be unsent or the answer unread. Once only, or a
                # process that is always late would never leave a stalled server.
                excused, self._silent_since = True, time.monotonic()
                continue
            if data is None:
                raise Unavailable(f"{self.address} said nothing for {self._stall_timeout:g} s.")
            if isinstance(data, Ended):
                raise from_status(self.address, *data)
            self._silent_since = time.monotonic()
            try:
                reply = wire.Reply.FromString(data)
            except DecodeError:
                raise Unavailable(f"{self.address} sent a reply that cannot be read.") from None
            kind = reply.WhichOneof("kind")
            if kind == "started":
                self.started, tag = reply.started, START
                self._note_worker(self.started)
            elif kind in ("decision", "refusal"):
                tag = getattr(reply, kind).tag
            elif kind == "ending":
                ending = self.ending = reply.ending
                if ending.workers_with_room:
                    self._note_worker(ending)
                raise from_status(self.address, _CODES.get(ending.code, StatusCode.UNKNOWN), ending.message)
            else:
                continue
            while self.unanswered and self.unanswered[0] <= tag:
                self.unanswered.popleft()
            return tag, reply

    def _note_worker(self, told: wire.Started | wire.Ending) -> None:
        self._connection.worker, self._connections.workers = told.worker, told.workers

    async def finish(self) -> None:
        """End in good order, and wait briefly for that: the episode's place is then free for the next."""
        try:
            if not self.unanswered:
                self._call.send([None])
                until = time.monotonic() + 0.5
                while isinstance(await self._call.receive(max(0.0, until - time.monotonic())), bytes):
                    pass  # Working
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._connection.streams.discard(id(self))
        self._call.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_call"):  # an episode that is dropped unclosed must not keep its place
            self.cancel()
