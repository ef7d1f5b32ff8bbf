"""One gRPC stream, whose client may stall or vanish at any time."""

import asyncio
import math
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from vlnse.protocol.refusals import STATUS, Refused
from vlnse_client import navigator_pb2 as wire
from vlnse_client.transport import READS_ENDING

WORKING = wire.Reply(working=wire.Working()).SerializeToString()
WORKING_SECONDS = 1.0
ABORT_SECONDS = 1.0  # for a status to get out, to a client that may not be reading

T = TypeVar("T")


def header(metadata: Iterable[Any] | None, name: str) -> str:
    return str(dict(metadata or ()).get(name, ""))


class StreamEnded(Exception):
    """The client has closed the stream, or has gone."""


class ClientStream:
    """Its clock is `tick`, because two timers for every step would cost a tenth of the step."""

    def __init__(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._context = context
        self._handler = asyncio.current_task()
        self.model: str | None = None  # once it has chosen one
        self.reading = False
        self.is_unary = False  # its one reply must then be the only message
        self.unannounced = False  # whether a large message may arrive for which no memory is set aside
        self._patience = self._seconds_left = math.inf  # finite while it is the client's turn
        self._silent_seconds = 0.0
        self._interruption: tuple[str, str] | None = None  # its cause and message
        self._abort: asyncio.Task[None] | None = None
        self._notice: asyncio.Task[None] | None = None

    def header(self, name: str) -> str:
        return header(self._context.invocation_metadata(), name)

    async def write(self, reply: bytes, seconds: float) -> None:
        """A client that does not read counts as idle too."""
        if self._notice is not None:  # gRPC allows one write at a time
            await self._wait_for_client(self._notice, seconds)
            self._notice = None
        await self._wait_for_client(self._context.write(reply), seconds)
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

    async def end(self, refusal: Refused, ending: wire.Ending) -> None:
        """A balancer may drop the status, so a client that asks is first told it in a message."""
        self._context.set_code(status := STATUS[refusal.cause])
        self._context.set_details(str(refusal))
        if self._interruption or not self.header(READS_ENDING):
            return
        ending.code, ending.message = status.value[0], str(refusal)
        with suppress(TimeoutError, grpc.aio.BaseError):
            async with asyncio.timeout(ABORT_SECONDS):
                if self._notice is not None:
                    await self._notice
                await self._context.write(wire.Reply(ending=ending).SerializeToString())
                await asyncio.Future()  # until the client hangs up

    def interrupt(self, cause: str, message: str) -> None:
        """End it now if it is being read, and otherwise at its next message."""
        self._interruption = cause, message
        if self.reading:  # cancelling the read would leak a message that had arrived
            self.reading = False
            self._patience = self._seconds_left = ABORT_SECONDS
            self._abort = asyncio.create_task(self._send_status(cause, message))

    def tick(self, seconds: float) -> None:
        self._silent_seconds += seconds
        self._seconds_left -= seconds
        if self._seconds_left == math.inf:
            if not self.is_unary:
                self._break_silence()
        elif self._seconds_left < 0 and self._handler is not None:
            idle = "idle", f"The stream lay idle for {self._patience:g} s. Replay the episode."
            self._interruption = self._interruption or idle
            self._handler.cancel()

    async def _wait_for_client(self, event: Awaitable[T], seconds: float) -> T:
        self._patience = self._seconds_left = ABORT_SECONDS if self._interruption else seconds
        try:
            result = await event
            if self._interruption is None:
                return result
            del result  # a traceback may keep this frame for a while
        except asyncio.CancelledError:
            if self._interruption is None:
                raise
        except grpc.aio.BaseError:
            if self._interruption is None:
                raise StreamEnded from None
        finally:
            self._seconds_left = math.inf
        raise Refused(*self._interruption)

    async def _send_status(self, cause: str, message: str) -> None:
        if self._seconds_left < math.inf:  # or the read has ended meanwhile, and the handler sends it
            with suppress(grpc.aio.BaseError):
                await self._context.abort(STATUS[cause], message)

    def _break_silence(self) -> None:
        """So that the client can tell a slow server or link from a stalled one."""
        if self._silent_seconds >= WORKING_SECONDS and (self._notice is None or self._notice.done()):
            self._silent_seconds = 0.0
            self._notice = asyncio.create_task(self._write_notice())

    async def _write_notice(self) -> None:
        with suppress(grpc.aio.BaseError):
            await self._context.write(WORKING)
