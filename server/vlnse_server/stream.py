"""One gRPC stream, whose client may stall or vanish at any time."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

import grpc

from vlnse.protocol.refusals import Refused
from vlnse_client import navigator_pb2 as wire

WORKING = wire.Reply(working=wire.Working()).SerializeToString()
WORKING_SECONDS = 1.0

T = TypeVar("T")


class StreamEnded(Exception):
    """The client has closed the stream, or has gone."""


class ClientStream:
    """Its clock is `tick`, because two timers for every step would cost a tenth of the step."""

    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._context = context
        self._handler = asyncio.current_task()
        self.reading = False
        self.unannounced = False  # whether a large message may arrive for which no memory is set aside
        self._patience = self._seconds_left = math.inf  # finite while it is the client's turn
        self._silent_seconds = 0.0
        self._interruption: Refused | None = None
        self._notice: asyncio.Task[None] | None = None

    async def write(self, reply: wire.Reply, seconds: float) -> None:
        """A client that does not read counts as idle too."""
        if self._notice is not None:  # gRPC allows one write at a time
            await self._wait_for_client(self._notice, seconds)
            self._notice = None
        await self._wait_for_client(self._context.write(reply.SerializeToString()), seconds)
        self._silent_seconds = 0.0

    async def read(self, seconds: float, uploading: bool = False) -> bytes:
        """`uploading` is for a request's later pieces, whose arrival the client is told of."""
        self.reading = True
        try:
            data = await self._wait_for_client(self._context.read(), seconds)
        finally:
            self.reading = False
        if not isinstance(data, bytes):
            raise StreamEnded
        if uploading:
            self._break_silence()
        else:
            self._silent_seconds = 0.0
        return data

    def interrupt(self, refusal: Refused) -> None:
        """End the stream, while it waits for its client."""
        if self._interruption is None and self._handler is not None:
            self._interruption, self.reading = refusal, False
            self._handler.cancel()

    def tick(self, seconds: float) -> None:
        self._silent_seconds += seconds
        self._seconds_left -= seconds
        if self._seconds_left == math.inf:
            self._break_silence()
        elif self._seconds_left < 0:
            self.interrupt(
                Refused("idle", f"The stream lay idle for {self._patience:g} s. Replay the episode.")
            )

    async def _wait_for_client(self, event: Awaitable[T], seconds: float) -> T:
        self._patience = self._seconds_left = seconds
        try:
            return await event
        except asyncio.CancelledError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        except grpc.aio.BaseError:
            raise StreamEnded from None
        finally:
            self._seconds_left = math.inf

    def _break_silence(self) -> None:
        """So that the client can tell a slow server or link from a stalled one."""
        if self._silent_seconds >= WORKING_SECONDS and (self._notice is None or self._notice.done()):
            self._silent_seconds = 0.0
            self._notice = asyncio.create_task(self._write_notice())

    async def _write_notice(self) -> None:
        with suppress(grpc.aio.BaseError):
            await self._context.write(WORKING)
