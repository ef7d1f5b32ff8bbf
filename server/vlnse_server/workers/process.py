"""A worker as the supervisor sees it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from threading import Event, Lock, Thread
from typing import Any

from vlnse_server.workers.shares import VARIABLE, Share
from vlnse_server.workers.totals import Snapshot


class Worker:
    def __init__(self, share: Share) -> None:
        """It runs this process's own command line again, since gRPC does not survive a fork."""
        self.share = share
        self.status: dict[str, Any] = {}  # see Server._status. Empty until it has loaded
        self.metrics: Snapshot = []  # as it last gave them
        self.has_answered = Event()  # the last request for metrics
        self.error: str | None = None
        self.silent_seconds = 0.0
        self.has_port = self.has_served = self.is_leaving = False
        self.bundle: str | None = None  # the listing of those that it serves, once it has loaded
        self.vote: tuple[str, str] | None = None  # in a reload: see bundles.Agree
        ours, theirs = socket.socketpair()
        with theirs:
            settings = {VARIABLE: json.dumps(asdict(replace(share, link=theirs.fileno())))}
            if share.gpu is not None:
                settings["CUDA_VISIBLE_DEVICES"] = share.gpu
            self.process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                env=os.environ | settings,
                pass_fds=[theirs.fileno(), share.rooms],
            )
        self._connection, self._sending = Connection(ours.detach()), Lock()
        self.has_answered.set()
        self._reader = Thread(target=self._read, name="link", daemon=True)
        self._reader.start()

    @property
    def has_gone(self) -> bool:
        """And all that it said has been read."""
        return self.process.poll() is not None and not self._reader.is_alive()

    @property
    def ready(self) -> bool:
        return bool(self.status.get("ready")) and self.process.returncode is None

    def tell(self, do: str, **details: object) -> None:
        with self._sending, suppress(OSError):  # its end is noticed elsewhere
            self._connection.send_bytes(json.dumps({"do": do, **details}).encode())

    def ask_for_metrics(self) -> None:
        if self.has_answered.is_set():  # or a frozen worker's requests would pile up
            self.has_answered.clear()
            self.tell("metrics")

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = json.loads(self._connection.recv_bytes())
                if (
                    message.get("status", self.status) != self.status
                ):  # it has the time of its loop's last tick
                    self.silent_seconds = 0.0
                self.status, self.error = message.get("status", self.status), message.get("error", self.error)
                self.bundle = self.bundle or self.status.get("bundle")
                if "vote" in message:
                    self.vote = tuple(message["vote"])
                if "metrics" in message:
                    self.metrics = message["metrics"]
                    self.has_answered.set()
        self.has_answered.set()
