"""The client's end of one stream, which may stall or vanish at any time."""

import asyncio
from contextlib import suppress
from typing import TypeVar

import grpc

from vlnse_client import navigator_pb2 as wire
from vlnse_server.refusals import Refused

T = TypeVar("T")

WORKING = wire.Reply(working=wire.Working()).SerializeToString()
WORKING_SECONDS = 1.0


class Peer:
    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._notice: asyncio.Task[None] | None = None

    async def exchange(self, reply: wire.Reply | None, seconds: float) -> bytes | None:
        """Send a reply and read the next request, or None at the end. Not reading counts as idle too."""
        try:
            async with asyncio.timeout(seconds):
                if self._notice is not None:  # gRPC allows one write at a time
                    await self._notice
                    self._notice = None
                if reply is not None:
                    await self._context.write(reply.SerializeToString())
                request = await self._context.read()
        except TimeoutError:
            raise Refused("idle", f"The stream lay idle for {seconds:g} s. Replay the episode.") from None
        except grpc.aio.BaseError:  # it has gone
            return None
        return request if isinstance(request, bytes) else None

    async def wait_for(self, answer: asyncio.Future[T]) -> T:
        """Meanwhile tell the client that the server is working, so that it can tell slow from stalled."""
        self._timer = self._loop.call_later(WORKING_SECONDS, self._reassure)
        try:
            return await answer
        finally:
            self._timer.cancel()

    def _reassure(self) -> None:
        self._timer = self._loop.call_later(WORKING_SECONDS, self._reassure)
        if self._notice is None or self._notice.done():
            self._notice = self._loop.create_task(self._write_notice())

    async def _write_notice(self) -> None:
        with suppress(grpc.aio.BaseError):
            await self._context.write(WORKING)
