"""The blocking client."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import grpc

from vlnse_client.answers import Decision, Description
from vlnse_client.episode import EpisodeBase
from vlnse_client.errands import Understanding, encode_question
from vlnse_client.observation import Observation
from vlnse_client.plans import Plan, encode_plan
from vlnse_client.transport import NAVIGATE, Ended, Metadata, Stream, Transport

T = TypeVar("T")


class Episode(EpisodeBase):
    def step(self, observation: Observation, timeout: float | None = None) -> Decision:
        """Decide on one observation. A step that raises counts as never sent."""
        return _complete(self._step(observation, timeout))

    def close(self) -> None:
        _complete(self._close())

    def __enter__(self) -> Episode:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(Transport):
    """Safe to share among threads, each with episodes of its own."""

    _api = grpc

    def describe(self, timeout: float | None = None, wait: bool = False) -> Description:
        """It fails at once where nothing listens, unless it is to `wait` for a server that is loading."""
        return _complete(self._describe(timeout, wait))

    def models(self, timeout: float | None = None) -> list[str]:
        """The names that `model` may have."""
        return _complete(self._models(timeout))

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
    ) -> Episode:
        """Start an episode. `bundle` pins it to one bundle's id, and `wait` queues on a full server."""
        episode = Episode(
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
        _complete(episode._begin())
        return episode

    def plan(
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
        """The best destinations from a viewpoint and heading. The options after those are an episode's."""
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
        return _complete(self._plan(request, timeout))

    def understand(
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
        """What the words ask of a robot at this pose. Given a `Site.checksum`, no other site will do."""
        request = encode_question(instruction, x, y, yaw, site, bundle, wait, episode_id)
        return _complete(self._understand(request, timeout))

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for channel in self._all_channels():
            channel.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _navigate(self, channel: Any, address: str, metadata: Metadata) -> Stream:
        _in_use[self] = os.getpid()
        return _ThreadStream(channel, metadata)

    @staticmethod
    def _disconnect(channel: Any) -> None:
        channel.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _call(self, address: str, method: str, request: bytes, seconds: float) -> bytes | Ended:
        with self._lock:
            call = self._channel(address).unary_unary(method)
            future = call.future(request, timeout=seconds, metadata=self._metadata)
        return _ended(future) if future.code() != grpc.StatusCode.OK else cast(bytes, future.result())


_in_use: WeakKeyDictionary[Client, int] = WeakKeyDictionary()  # with the process whose channels it has


@atexit.register
def _close_clients() -> None:
    """Later in the exit gRPC's threads are frozen, locks and all, and ending a call would wait for ever."""
    for client, process in list(_in_use.items()):
        if process == os.getpid() and not client.closed:
            client.close()


class _ThreadStream(Stream):
    """gRPC's blocking reads have no timeout, so a thread reads into a queue, which has."""

    def __init__(self, channel: Any, metadata: Metadata) -> None:
        self._requests: SimpleQueue[Iterable[bytes | None]] = SimpleQueue()
        self._replies: SimpleQueue[bytes | Ended] = SimpleQueue()
        messages = chain.from_iterable(iter(self._requests.get, None))
        self._call: Any = channel.stream_stream(NAVIGATE)(iter(messages.__next__, None), metadata=metadata)
        threading.Thread(target=self._read, name="vlnse-replies", daemon=True).start()

    def send(self, messages: Iterable[bytes | None]) -> None:
        self._requests.put(messages)

    async def receive(self, seconds: float) -> bytes | Ended | None:
        try:
            return self._replies.get(timeout=seconds)
        except Empty:
            return None

    def cancel(self) -> None:
        self._call.cancel()

    def _read(self) -> None:
        with suppress(grpc.RpcError):
            for reply in self._call:
                self._replies.put(reply)
        self._requests.put([None])  # frees gRPC's sending thread
        self._replies.put(_ended(self._call))


def _ended(call: grpc.Call) -> Ended:
    return Ended(call.code(), call.details() or "")


def _complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run shared logic whose I/O blocks instead of suspending."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError("blocking I/O suspended")
