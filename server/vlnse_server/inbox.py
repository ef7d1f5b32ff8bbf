"""One stream's requests, and the memory that they take from their arrival to their answer.

gRPC takes in a whole message before it tells us of it. So a client that can sends a large request in pieces,
and those after the first stay with the client until there is room. Other clients' large requests arrive
unannounced. If there is no room for those, their streams are ended, here or by the memory guard, and are
read in turns when they come back.
"""

import asyncio

from vlnse.protocol.limits import SMALL_REQUEST_BYTES, Limits
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.requests import read_request
from vlnse_client import navigator_pb2 as wire
from vlnse_server.guard import NO_ROOM, MemoryGuard
from vlnse_server.stream import ClientStream

TURN_SECONDS = 1.0  # for which memory stays set aside for a client that may have nothing to send


class Inbox:
    def __init__(self, stream: ClientStream, guard: MemoryGuard, limits: Limits, sends_pieces: bool) -> None:
        self._stream, self._guard, self._limits = stream, guard, limits
        self._takes_turns = guard.lately_full and not sends_pieces
        self._held = 0
        stream.unannounced = not sends_pieces

    async def receive(self) -> tuple[wire.Request, bytes]:
        """The next request, parsed and as it came. Call `release` when it has been answered."""
        data = await (
            self._read_in_turn() if self._takes_turns else self._stream.read(self._limits.idle_seconds)
        )
        if len(data) > SMALL_REQUEST_BYTES:
            self._hold_arrived(len(data))
        request = read_request(data, self._limits)
        if not request.HasField("piece"):
            return request, data
        if len(data) > SMALL_REQUEST_BYTES:  # it may have to wait, with no memory set aside
            raise invalid(f"A request's first piece may have {SMALL_REQUEST_BYTES // 2} bytes at most.")
        data = await self._assemble(request.piece)
        return read_request(data, self._limits), data

    def release(self) -> None:
        if self._held:
            held, self._held = self._held, 0
            self._guard.requests.give_back(held)

    async def _hold(self, nbytes: int) -> None:
        await self._guard.requests.take(nbytes)
        self._held = nbytes

    def _hold_arrived(self, nbytes: int) -> None:
        check_size(nbytes, self._limits.max_message_bytes)
        requests, growth = self._guard.requests, nbytes - self._held
        self._guard.check()  # the event loop may have many such to get through before the guard's next turn
        if growth > 0 and not requests.fits(growth) and requests.used > self._held:
            self._guard.note_full()
            raise Refused("moved", NO_ROOM)
        self._held, self._takes_turns = nbytes, False
        requests.give_back(-growth)

    async def _read_in_turn(self) -> bytes:
        def end_turn() -> None:
            self._takes_turns, self._stream.unannounced = False, True
            self.release()

        await self._hold(self._guard.usual_request_bytes)
        self._stream.unannounced = False
        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, end_turn)
        try:
            return await self._stream.read(self._limits.idle_seconds)
        finally:
            timer.cancel()
            self._stream.unannounced = True

    async def _assemble(self, piece: wire.Piece) -> bytes:
        total, limits = piece.request_bytes, self._limits
        check_size(total, limits.max_message_bytes)
        self.release()
        await self._hold(total)
        data = bytearray(piece.data)
        while len(data) < total:
            following = read_request(await self._stream.read(limits.piece_seconds, uploading=True), limits)
            if not (more := following.piece.data):
                raise invalid("A request's pieces must follow each other, and none may be empty.")
            data += more
        if len(data) > total:
            raise invalid(f"The pieces have {len(data)} bytes, and the first announced {total}.")
        return bytes(data)


def check_size(nbytes: int, limit: int) -> None:
    if nbytes > limit:  # in gRPC's own words, by which clients know this from a full server
        raise Refused("message_size", f"Received message larger than max ({nbytes} vs. {limit})")
