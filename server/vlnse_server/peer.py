"""The client's end of one stream, which may stall or vanish at any time."""

import asyncio
import math
from contextlib import suppress

import grpc

from vlnse.protocol.refusals import Refused
from vlnse_client import navigator_pb2 as wire

WORKING = wire.Reply(working=wire.Working()).SerializeToString()
WORKING_SECONDS = 1.0


class Peer:
    """Its clock is `tick`, because two timers for every step would cost a tenth of the step."""

    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._context = context
        self._handler = asyncio.current_task()
        self._seconds_left = math.inf
        self._servers_turn = False
        self._expired = False
        self._notice: asyncio.Task[None] | None = None

    async def exchange(self, reply: wire.Reply | None, seconds: float) -> bytes | None:
        """Send a reply and read the next request, or None at the end. Not reading counts as idle too."""
        self._servers_turn, self._seconds_left = False, seconds
        try:
            if self._notice is not None:  # gRPC allows one write at a time
                await self._notice
                self._notice = None
            if reply is not None:
                await self._context.write(reply.SerializeToString())
            request = await self._context.read()
        except asyncio.CancelledError:
            if not self._expired:
                raise
            raise Refused("idle", f"The stream lay idle for {seconds:g} s. Replay the episode.") from None
        except grpc.aio.BaseError:  # it has gone
            return None
        self._servers_turn, self._seconds_left = True, WORKING_SECONDS
        return request if isinstance(request, bytes) else None

    def tick(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left >= 0:
            return
        if self._servers_turn:  # say so, so that the client can tell slow from stalled
            self._seconds_left = WORKING_SECONDS
            if self._notice is None or self._notice.done():
                self._notice = asyncio.create_task(self._write_notice())
        elif self._handler is not None:
            self._expired, self._seconds_left = True, math.inf
            self._handler.cancel()

    async def _write_notice(self) -> None:
        with suppress(grpc.aio.BaseError):
            await self._context.write(WORKING)
