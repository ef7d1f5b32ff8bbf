"""The server's life: listen, keep watch, reload on SIGHUP, and drain on SIGTERM."""

import asyncio
import math
import os
import signal
import time
from dataclasses import replace
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from vlnse.base.machine import usable_cores
from vlnse.protocol.limits import WINDOW_BYTES
from vlnse_server.logs import log
from vlnse_server.metrics import serve_http
from vlnse_server.ports import Ports, address_of, check_free, port_taken
from vlnse_server.replica import Replica
from vlnse_server.security import TokenGate
from vlnse_server.service import SERVICE, navigator
from vlnse_server.workers.link import Link

TICK_SECONDS = 0.1
NOTICE_SECONDS = 5.0  # for which a draining server still answers health checks
FLUSH_SECONDS = 2.0  # for the last recordings to reach the disk
STALE_SECONDS = 5.0  # without a tick, the event loop itself is stuck

OPTIONS = [
    ("grpc.keepalive_time_ms", 20_000),  # these three find a client that has vanished
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.bdp_probe", 0),  # it would widen the window to megabytes for each flooding stream
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    ("grpc.http2.max_frame_size", WINDOW_BYTES),
]


class Server:
    def __init__(self, replica: Replica, ports: Ports, link: Link | None = None) -> None:
        """With a `link` it is one of several workers, whose supervisor has the metrics and gives the port."""
        self._replica, self._ports, self._link = replica, ports, link
        self._listening = False
        self._health = health.aio.HealthServicer()
        self._reload_wanted = asyncio.Event()
        self._drain_until = self._close_door_at = math.inf
        self._closing: asyncio.Task[None] | None = None
        self._ticked_at = time.monotonic()

    async def run(self, reload_at_once: bool) -> None:
        replica, loop = self._replica, asyncio.get_running_loop()
        # Workers reload together, when their supervisor says so.
        loop.add_signal_handler(signal.SIGHUP, int if self._link else self._reload_wanted.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._drain_once if self._link else self._drain)
        if reload_at_once and not self._link:
            self._reload_wanted.set()
        if link := self._link:
            link.status, link.registry = self._status, replica.metrics.registry
            self._ports = replace(self._ports, port=await asyncio.wrap_future(link.port), metrics_port=None)
            replica.security.reread(quietly=True)  # it has heard of no SIGHUP that came while it loaded
        elif self._ports.port:
            check_free(self._ports)

        server, address = self._listen()
        metrics_address = self._serve_metrics()
        await self._publish_health()
        await server.start()
        self._listening, self._ticked_at = True, time.monotonic()
        if link:
            replica.rooms = link.rooms
            replica.publish_room()
            bundle = self._described().get("bundle")
            log("worker_ready", pid=os.getpid(), threads=usable_cores(), bundle=bundle)
        else:
            log("ready", address=address, metrics=metrics_address, **self._described())
        chores = [
            asyncio.create_task(each)
            for each in (self._reload_when_asked(), replica.guard.run(), replica.recheck_while_sick())
        ]
        await self._watch_until_drained(server)
        for chore in chores:
            chore.cancel()
        log("stopped", episodes_cut_off=replica.admission.total.episodes)
        await server.stop(TICK_SECONDS)  # lets the last replies out
        if replica.recorder:
            await asyncio.to_thread(replica.recorder.flush, FLUSH_SECONDS)

    def _described(self) -> dict[str, Any]:
        replica = self._replica
        bundles, security, recording = replica.bundles.current, replica.security, replica.recording
        models = [each.described for each in bundles.values()]
        return {
            **({"models": models} if replica.has_folder else models[0]),
            "tls": security.credentials is not None,
            "mutual_tls": security.mutual,
            "token": security.asks_for_token,
            "record": str(recording.folder.absolute()) if recording else None,
            "record_pictures": bool(recording and recording.pictures),
        }

    def _is_ready(self) -> bool:
        return self._listening and self._replica.ready and time.monotonic() - self._ticked_at < STALE_SECONDS

    def _status(self) -> dict[str, object]:
        """For the supervisor, from another thread."""
        return {
            "ready": self._is_ready(),
            "hung": self._replica.runner.hung,
            "sick": self._replica.sick,
            "ticked_at": self._ticked_at,
            "described": self._described(),
            "bundle": self._replica.bundles.listing,
        }

    def _listen(self) -> tuple[grpc.aio.Server, str]:
        replica, security, ports = self._replica, self._replica.security, self._ports
        server = grpc.aio.server(
            handlers=[navigator(replica)],
            interceptors=[TokenGate(security, replica.note)] if security.asks_for_token else [],
            options=[
                *OPTIONS,
                # Or a second server would silently share the port.
                ("grpc.so_reuseport", int(bool(self._link))),
                # This cannot change later, so it is the most that any bundle takes. Each checks its own.
                ("grpc.max_receive_message_length", replica.limits.max_picture_message_bytes),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        wanted = address_of(ports.host, ports.port)
        try:
            if security.credentials is None:
                port = server.add_insecure_port(wanted)
            else:
                port = server.add_secure_port(wanted, security.credentials)
        except RuntimeError:
            raise port_taken(ports.host, ports.port) from None
        return server, address_of(ports.host, port)

    def _serve_metrics(self) -> str | None:
        host, port, replica = self._ports.metrics_host, self._ports.metrics_port, self._replica
        if port is None:
            return None
        return address_of(host, serve_http(host, port, replica.metrics.registry, self._is_ready).server_port)

    async def _watch_until_drained(self, server: grpc.aio.Server) -> None:
        replica, published = self._replica, True
        commands = {"reload": self._reload_wanted.set, "drain": self._drain_once, "stop": self._drain}
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._ticked_at = time.monotonic()
            while self._link and self._link.commands:
                commands[self._link.commands.popleft()]()
            replica.tick(TICK_SECONDS)
            if replica.ready != published:
                published = replica.ready
                await self._publish_health()
            elif replica.draining and (
                not replica.admission.total.episodes or self._ticked_at > self._drain_until
            ):
                return
            if self._ticked_at > self._close_door_at:
                # GOAWAY, so that a client behind a TCP balancer opens its next connection elsewhere.
                self._close_door_at = math.inf
                self._closing = asyncio.create_task(server.stop(replica.limits.drain_seconds))
            await replica.bundles.sweep()

    async def _publish_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await self._health.set(service, statuses.SERVING if self._replica.ready else statuses.NOT_SERVING)

    async def _reload_when_asked(self) -> None:
        agree = self._link.agree if self._link else None
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            self._replica.reread_security()
            await self._replica.bundles.reload(self._replica.admission.committed_bytes, agree)

    def _drain(self) -> None:
        """A second signal ends the wait."""
        replica = self._replica
        seconds = 0.0 if replica.draining else replica.limits.drain_seconds
        replica.draining, self._drain_until = True, time.monotonic() + seconds
        self._close_door_at = time.monotonic() + NOTICE_SECONDS
        replica.publish_room()
        log("draining", episodes=replica.admission.total.episodes, seconds=seconds)

    def _drain_once(self) -> None:
        """A worker may get one signal twice: from its supervisor, and as one of a group of processes."""
        if not self._replica.draining:
            self._drain()
