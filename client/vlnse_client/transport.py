"""What the blocking and the asyncio client share: settings, and the I/O that each must supply.

The logic above this is written once, as coroutines. The blocking client's I/O never suspends, so
it runs them with no event loop.
"""

from __future__ import annotations

import itertools
import math
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import grpc

from vlnse_client import navigator_pb2 as wire
from vlnse_client.answers import Description, decode_description
from vlnse_client.connections import Connection, Connections
from vlnse_client.errands import Understanding, decode_understanding
from vlnse_client.errors import (
    BundleMismatch,
    DeadlineExceeded,
    ServerFull,
    Unavailable,
    Unreachable,
    UsageError,
    VlnseError,
    from_status,
)
from vlnse_client.plans import Plan, decode_plan
from vlnse_client.security import File, channel_credentials, find_tokens, is_local, is_on, switched_on

DESCRIBE = "/vlnse.v1.Navigator/Describe"
LIST_MODELS = "/vlnse.v1.Navigator/ListModels"
NAVIGATE = "/vlnse.v1.Navigator/Navigate"
PLAN = "/vlnse.v1.Navigator/Plan"
UNDERSTAND = "/vlnse.v1.Navigator/Understand"
READS_ENDING, REFUSED = "vlnse-reads-ending", "vlnse-refused"  # metadata: see navigator.proto
Metadata = tuple[tuple[str, str], ...]

CHANNEL_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC's own backoff grows to two minutes, during which a restarted server would go unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 64 * 2**20),  # a decision may repeat its observation's parts
    ("grpc.lb_policy_name", "round_robin"),  # where a name resolves to several replicas
    ("grpc.use_local_subchannel_pool", 1),  # or a new client would inherit another's backoff
)
NO_PROXY = (("grpc.enable_http_proxy", 0), ("grpc.address_http_proxy_enabled_addresses", ""))
SHUN_SECONDS = 15  # for which an address that failed is tried last
DESCRIBE_PAUSE = 0.25  # seconds between rounds, while a server is waited for
WAIT_SECONDS = 600.0  # the default deadline of a start or a plan that waits its turn


class Ended(NamedTuple):
    code: grpc.StatusCode
    details: str


class Stream(ABC):
    @abstractmethod
    def send(self, messages: Iterable[bytes | None]) -> None:
        """Queue messages. None among them says that there are no more. It never waits."""

    @abstractmethod
    async def receive(self, seconds: float) -> bytes | Ended | None:
        """The next reply, or None if there is none in that time."""

    @abstractmethod
    def cancel(self) -> None: ...


class Transport(ABC):
    _api: Any  # grpc or grpc.aio

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        model: str | None = None,
        timeout: float = 30.0,
        stall_timeout: float = 5.0,
        retries: int | None = None,
        token: str | None = None,
        token_file: File | None = None,
        tls: bool | None = None,
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        insecure: bool = False,
    ) -> None:
        """`address` is HOST:PORT, or several as a list or with commas between them. `model` names one of
        the server's bundles, where it has several. It defaults to VLNSE_MODEL.

        `timeout` is every call's default deadline, in seconds. A server that says nothing for
        `stall_timeout` is left for another, and a call goes on trying until its deadline. If `retries` is
        given, it stops sooner, after that many more tries of each address.
        The rest default to VLNSE_TOKEN, VLNSE_TOKEN_FILE, VLNSE_TLS, VLNSE_CA_FILE, VLNSE_CERT_FILE,
        VLNSE_KEY_FILE and VLNSE_INSECURE. `insecure` lets a token leave this machine without TLS.
        """
        listed = address.split(",") if isinstance(address, str) else address
        self.addresses = list(dict.fromkeys(each.strip() for each in listed if each.strip()))
        if not self.addresses or any(each.startswith(("http://", "https://")) for each in self.addresses):
            raise UsageError(f"Give the server's address as HOST:PORT, not {address!r}.")
        self.model = os.environ.get("VLNSE_MODEL", "") if model is None else model
        if not (isinstance(self.model, str) and self.model.isprintable()):
            raise UsageError(f"model must be the name of one of the server's bundles, not {self.model!r}.")
        self.timeout = checked_seconds("timeout", timeout)
        self.stall_timeout = checked_seconds("stall_timeout", stall_timeout)
        self.retries = retries
        self.closed = False
        self.reached = False  # whether any server has ever answered
        self._credentials = channel_credentials(tls, ca_file, cert_file, key_file)
        lines = list(find_tokens(token, token_file).values())
        self._metadata = tuple(("authorization", f"Bearer {line.split()[0]}") for line in lines[:1])
        insecure = is_on("insecure", insecure) or switched_on("VLNSE_INSECURE")
        if self._metadata and self._credentials is None and not insecure:
            for each in self.addresses:
                if not is_local(each):
                    raise UsageError(
                        f"The token would travel to {each} in plain text. Turn TLS on (VLNSE_TLS=1 or "
                        "VLNSE_CA_FILE), or allow it with VLNSE_INSECURE=1."
                    )
        self._connections: dict[str, Connections] = {}
        self._lock = threading.Lock()
        self._turn = itertools.count(random.randrange(len(self.addresses)))
        self._shunned_until = dict.fromkeys(self.addresses, 0.0)

    def rotation(self) -> list[str]:
        """The addresses in the order to try them: by turns, and those that lately failed last."""
        now = time.monotonic()
        sound = [each for each in self.addresses if self._shunned_until[each] <= now]
        shunned = sorted(set(self.addresses) - set(sound), key=self._shunned_until.__getitem__)
        first = next(self._turn) % max(len(sound), 1)
        return sound[first:] + sound[:first] + shunned

    def shun(self, address: str) -> None:
        self._shunned_until[address] = time.monotonic() + SHUN_SECONDS

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("The client is closed.")

    def deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else checked_seconds("timeout", timeout))

    def open_stream(
        self, address: str, owner: int, workers: Collection[int], refused: bool
    ) -> tuple[Stream, Connections, Connection]:
        """`owner` counts among the connection's streams until the caller takes it out.

        `workers` are those to aim for, if any. `refused` says that some replica would not take the episode.
        """
        metadata = (*self._metadata, (READS_ENDING, "1"), *[(REFUSED, "1")] * refused)
        with self._lock:  # so that close() cannot come between the check and the call
            connections = self._connections_to(address)
            connection = connections.least_busy(workers)
            stream = self._navigate(connection.channel, address, metadata)
            connection.streams.add(owner)
        return stream, connections, connection

    def _channel(self, address: str) -> Any:
        return self._connections_to(address).all[0].channel

    def _all_channels(self) -> list[Any]:
        return [each.channel for own in self._connections.values() for each in own.all]

    def _connections_to(self, address: str) -> Connections:
        """Channels open on first use, since those of grpc.aio need a running loop."""
        self.check_open()
        if address not in self._connections:
            # gRPC would obey http_proxy even for loopback, and a proxy reads all that has no TLS.
            direct = is_local(address) or (self._metadata and self._credentials is None)
            options = (*CHANNEL_OPTIONS, *(NO_PROXY if direct else ()))
            connect = (
                partial(self._api.insecure_channel, address, options)
                if self._credentials is None
                else partial(self._api.secure_channel, address, self._credentials, options)
            )
            self._connections[address] = Connections(connect, self._disconnect)
        return self._connections[address]

    def check_model(self, address: str, answered: str) -> None:
        """A server before 0.3 ignores the name, and its one bundle may be for another building."""
        if self.model and answered != self.model:
            raise BundleMismatch(f"{address} does not know models by name. Upgrade it, or give no model.")

    async def _describe(self, timeout: float | None, wait: bool) -> Description:
        request = wire.DescribeRequest(model=self.model).SerializeToString()
        address, reply = await self._ask(DESCRIBE, request, timeout, wait)
        described = wire.Description.FromString(reply)
        self.check_model(address, described.model)
        return decode_description(described)

    async def _models(self, timeout: float | None) -> list[str]:
        _, reply = await self._ask(LIST_MODELS, b"", timeout, False)
        return wire.Models.FromString(reply).names[:]

    async def _plan(self, request: wire.PlanRequest, timeout: float | None) -> Plan:
        reply = await self._insist(PLAN, request, timeout)
        return decode_plan(wire.Planned.FromString(reply), request.episode_id)

    async def _understand(self, request: wire.UnderstandRequest, timeout: float | None) -> Understanding:
        reply = await self._insist(UNDERSTAND, request, timeout)
        return decode_understanding(wire.Understanding.FromString(reply), request.episode_id)

    async def _insist(
        self, method: str, request: wire.PlanRequest | wire.UnderstandRequest, timeout: float | None
    ) -> bytes:
        """For a call that changes nothing. It is asked again wherever a server fails, until the deadline."""
        self.check_open()
        request.model = self.model
        deadline = self.deadline(WAIT_SECONDS if request.wait and timeout is None else timeout)
        try:
            for rounds in itertools.count():
                found = await self._try_each(method, request.SerializeToString(), deadline)
                if isinstance(found, bytes):
                    return found
                is_wrong_address = not (self.reached or request.wait) and all(
                    isinstance(e, Unreachable) for e in found
                )
                full = [each for each in found if isinstance(each, ServerFull)]
                if (full and not request.wait) or is_wrong_address or rounds == self.retries:
                    raise (full or found)[0]
                if not full and (others := [each for each in found if not isinstance(each, Unavailable)]):
                    raise others[0]
                if time.monotonic() + DESCRIBE_PAUSE > deadline:
                    break
                await self.sleep(DESCRIBE_PAUSE)
            raise DeadlineExceeded(f"No answer came within the call's deadline. {found[-1]}")
        except VlnseError as error:
            error.episode_id = request.episode_id
            raise

    async def _try_each(self, method: str, request: bytes, deadline: float) -> bytes | list[VlnseError]:
        """A unary call is silent while it runs, so the addresses that are left share the time equally."""
        addresses, errors = self.rotation(), list[VlnseError]()
        for tried, address in enumerate(addresses):
            seconds = (deadline - time.monotonic()) / (len(addresses) - tried)
            reply = await self._call(address, method, request, seconds)
            if not isinstance(reply, Ended):
                self.reached = True
                return reply
            errors.append(error := from_status(address, *reply))
            if reply.code == grpc.StatusCode.UNIMPLEMENTED:
                errors[-1] = BundleMismatch(f"{address} is too old for this call. Upgrade it.")
            elif isinstance(error, Unavailable):
                self.shun(address)
            elif not isinstance(error, (BundleMismatch, ServerFull)):  # no other replica would differ
                raise error
        return errors

    async def _ask(self, method: str, request: bytes, timeout: float | None, wait: bool) -> tuple[str, bytes]:
        """The first address that answers a unary call, and its reply."""
        self.check_open()
        deadline = self.deadline(timeout)
        while True:
            errors: list[VlnseError] = []
            for address in self.rotation():
                seconds = min(self.stall_timeout, deadline - time.monotonic())
                if not isinstance(reply := await self._call(address, method, request, seconds), Ended):
                    self.reached = True
                    return address, reply
                errors.append(error := from_status(address, *reply))
                if isinstance(error, Unavailable):
                    self.shun(address)
                elif not isinstance(error, BundleMismatch):  # another replica may have the model
                    raise error
            if refusals := [each for each in errors if not isinstance(each, Unavailable)]:
                raise refusals[0]
            if not wait or time.monotonic() + 2 * DESCRIBE_PAUSE > deadline:
                raise error
            await self.sleep(DESCRIBE_PAUSE)

    @abstractmethod
    def _navigate(self, channel: Any, address: str, metadata: Metadata) -> Stream: ...

    @staticmethod
    @abstractmethod
    def _disconnect(channel: Any) -> None: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _call(self, address: str, method: str, request: bytes, seconds: float) -> bytes | Ended:
        """A unary call."""


def checked_seconds(name: str, seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise UsageError(f"{name} must be a finite number of seconds, not {seconds}.")
    return seconds
