"""The asyncio client."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import suppress
from typing import Any, cast

import grpc

from vlnse_client.answers import Decision, Description
from vlnse_client.episode import EpisodeBase
from vlnse_client.errands import Understanding, encode_question
from vlnse_client.errors import UsageError
from vlnse_client.observation import Observation, has_pictures, with_pictures_read
from vlnse_client.plans import Plan, encode_plan
from vlnse_client.transport import LIST_MODELS, NAVIGATE, Ended, Metadata, Stream, Transport


class AsyncEpisode(EpisodeBase):
    """It starts when awaited, or on `async with`."""

    async def step(self, observation: Observation, timeout: float | None = None) -> Decision:
        """Decide on one observation. A step that raises or is cancelled counts as never sent."""
        if not self._begun:
            raise UsageError("The episode has not started. Await it, or enter it with `async with`.")
        if has_pictures(observation):  # reading and compressing would hold up the loop's other episodes
            observation = await asyncio.to_thread(with_pictures_read, observation)
        return await self._step(observation, timeout)

    async def close(self) -> None:
        await self._close()

    async def __aenter__(self) -> AsyncEpisode:
        if not self._begun:
            await self._begin()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, AsyncEpisode]:
        return self.__aenter__().__await__()


class AsyncClient(Transport):
    """For one event loop, on which any number of episodes may run at once."""

    _api = grpc.aio

    async def describe(self, timeout: float | None = None, wait: bool = False) -> Description:
        return await self._describe(timeout, wait)

    async def models(self, timeout: float | None = None) -> list[str]:
        return await self._models(timeout)

    def episode(
        self,
        instruction: str,
        truncate: bool = False,
        max_moves: int | None = None,
        bundle: str | None = None,
        attention: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        allow_unfamiliar: bool = False,
        episode_id: str | None = None,
    ) -> AsyncEpisode:
        """As `Client.episode`. Await the result, or enter it with `async with`."""
        return AsyncEpisode(
            self,
            instruction,
            truncate,
            max_moves,
            bundle,
            attention,
            wait,
            timeout,
            allow_unfamiliar,
            episode_id,
        )

    async def plan(
        self,
        instruction: str,
        viewpoint: str,
        heading: float,
        *,
        building: str | None = None,
        destinations: int = 3,
        truncate: bool = False,
        bundle: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
        allow_unfamiliar: bool = False,
        episode_id: str | None = None,
    ) -> Plan:
        """As `Client.plan`."""
        request = encode_plan(
            instruction,
            viewpoint,
            heading,
            building,
            destinations,
            truncate,
            bundle,
            wait,
            allow_unfamiliar,
            episode_id,
        )
        return await self._plan(request, timeout)

    async def understand(
        self,
        instruction: str,
        x: float,
        y: float,
        yaw: float,
        *,
        site: str | None = None,
        bundle: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
        episode_id: str | None = None,
    ) -> Understanding:
        """As `Client.understand`."""
        request = encode_question(instruction, x, y, yaw, site, bundle, wait, episode_id)
        return await self._understand(request, timeout)

    async def close(self) -> None:
        self.closed = True
        for channel in self._all_channels():
            await channel.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @staticmethod
    def _disconnect(channel: Any) -> None:
        asyncio.ensure_future(channel.close())  # noqa: RUF006 (with no calls, it ends at its first turn)

    def _navigate(self, channel: Any, address: str, metadata: Metadata) -> Stream:
        call = channel.stream_stream(NAVIGATE)(metadata=metadata)
        return _TaskStream(call, lambda: self._call(address, LIST_MODELS, b"", self.stall_timeout))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _call(self, address: str, method: str, request: bytes, seconds: float) -> bytes | Ended:
        call = self._channel(address).unary_unary(method)
        try:
            return cast(bytes, await call(request, timeout=seconds, metadata=self._metadata))
        except grpc.aio.AioRpcError as error:
            return Ended(error.code(), error.details() or "")


class _TaskStream(Stream):
    """Cancelling a read or a write would cancel the whole call, so tasks of their own do both."""

    def __init__(
        self, call: grpc.aio.StreamStreamCall[bytes, bytes], probe: Callable[[], Awaitable[bytes | Ended]]
    ) -> None:
        self._call, self._probe = call, probe
        self._loop = asyncio.get_running_loop()
        self._requests: deque[Iterable[bytes | None]] = deque()
        self._replies: deque[bytes | Ended] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[None] | None = None
        self._reader = self._loop.create_task(self._read())

    def send(self, messages: Iterable[bytes | None]) -> None:
        self._requests.append(messages)
        if self._writer is None:
            self._writer = self._loop.create_task(self._write())

    async def receive(self, seconds: float) -> bytes | Ended | None:
        until = self._loop.time() + seconds
        while not self._replies:
            # A timer that is due sooner will do. Setting one for every step costs a tenth of the step.
            if self._timer is None or self._timer.when() > until:
                self._cancel_timer()
                self._timer = self._loop.call_at(until, self._ring)
            self._arrival = self._loop.create_future()
            await self._arrival
            if self._loop.time() >= until:
                break
        return self._replies.popleft() if self._replies else None

    def cancel(self) -> None:
        if not self._loop.is_closed():
            self._cancel_timer()
            self._call.cancel()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        self._wake()

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def _write(self) -> None:
        try:
            while self._requests:
                for message in self._requests.popleft():
                    await (self._call.done_writing() if message is None else self._call.write(message))
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            return  # the reader reports why
        self._writer = None

    async def _read(self) -> None:
        ended, answered = Ended(grpc.StatusCode.CANCELLED, "cancelled"), False
        try:
            with suppress(grpc.RpcError):
                while isinstance(reply := await self._call.read(), bytes):
                    answered = True
                    self._replies.append(reply)
                    self._wake()
            ended = Ended(await self._call.code(), await self._call.details() or "")
            # When a write fails, grpc.aio replaces the call's status with this. A unary call shows the cause.
            if ended.details == "Internal error from Core" and not answered:
                with suppress(UsageError):
                    ended = probed if isinstance(probed := await self._probe(), Ended) else ended
        finally:
            self._replies.append(ended)
            self._wake()
