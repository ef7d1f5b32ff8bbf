"""A worker's end of its connection to the supervisor. Each message is one JSON object.

The supervisor sends {"do": "listen", "port": N}, "metrics", "reload", "drain" and "stop". The worker sends
its status several times a second, {"metrics": ...} when asked, and {"error": ...} if it cannot start.
It answers "reload" with {"vote": ...}, and keeps its old bundles until it hears "switch" or "keep".
"""

import asyncio
import json
import os
import shutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from threading import Lock, Thread

from prometheus_client import CollectorRegistry

from vlnse_server.workers.rooms import Rooms
from vlnse_server.workers.shares import Share
from vlnse_server.workers.totals import snapshot

STATUS_SECONDS = 0.1


class Link:
    def __init__(self, share: Share) -> None:
        self.index, self.rooms = share.index, Rooms(share.rooms)
        self.port: Future[int] = Future()  # known once every worker has loaded
        self._verdict: Future[bool] = Future()
        self.commands: deque[str] = deque()
        self.status: Callable[[], dict[str, object]] = dict
        self.registry = CollectorRegistry()
        self._connection, self._weights, self._sending = Connection(share.link), share.weights, Lock()
        Thread(target=self._converse, name="link", daemon=True).start()

    def send(self, **message: object) -> None:
        with self._sending:
            self._connection.send_bytes(json.dumps(message).encode())

    async def agree(self, found: str, servable: str) -> bool:
        self._verdict = Future()
        self.send(vote=[found, servable])
        return await asyncio.shield(asyncio.wrap_future(self._verdict))

    def _converse(self) -> None:
        try:
            while True:
                if self._connection.poll(STATUS_SECONDS):
                    self._obey(**json.loads(self._connection.recv_bytes()))
                self.send(status=self.status())
        except (EOFError, OSError):  # the supervisor was killed, and a killed server must free its port
            if self._weights:
                shutil.rmtree(self._weights, ignore_errors=True)
            os._exit(1)

    def _obey(self, do: str, port: int = 0) -> None:
        if do == "listen":
            self.port.set_result(port)
        elif do in ("switch", "keep"):
            self._verdict.set_result(do == "switch")
        elif do == "metrics":
            self.send(metrics=snapshot(self.registry))
        else:
            self.commands.append(do)
