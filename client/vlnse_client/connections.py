"""The connections to one address. There is one, unless the server there has several workers.

A connection stays with the worker that the server's kernel happened to give it. So a client that runs several
episodes at once opens more connections, until it has one to each worker, and gives each the same share.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any, Callable

TRIES_PER_WORKER = 8  # new connections in a burst. After those, it tries one a second


class Connection:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.worker: int | None = None  # that answered its last start, or sent it away
        self.streams: set[int] = set()  # the open ones


class Connections:
    """For one thread at a time."""

    def __init__(self, connect: Callable[[], Any], disconnect: Callable[[Any], None]) -> None:
        self._connect, self._disconnect = connect, disconnect
        self.all = [Connection(connect())]  # the first is never closed, and carries Describe too
        self.workers = 1
        self._tries, self._tried_at = 0.0, time.monotonic()

    def least_busy(self, wanted: Collection[int]) -> Connection:
        """If some workers are `wanted`, it leads to one of those, or is new and so may."""
        if self.workers <= 1 and len(self.all) == 1:
            return self.all[0]
        by_worker: dict[int | None, Connection] = {}
        for each in self.all.copy():
            spare = by_worker.setdefault(each.worker, each) is not each or each.worker is None
            if spare and not each.streams and each is not self.all[0]:
                self.all.remove(each)
                self._disconnect(each.channel)
        known = [each for each in by_worker.values() if each.worker is not None] or self.all[:1]
        best = min(known, key=lambda each: (each.worker not in wanted, len(each.streams)))
        untold = sum(each.worker is None for each in self.all)
        if (
            best.worker not in wanted
            if wanted
            else best.streams and len(known) + untold < self.workers and self._may_try()
        ):
            best = Connection(self._connect())
            self.all.append(best)
        return best

    def _may_try(self) -> bool:
        now = time.monotonic()
        self._tries, self._tried_at = max(0.0, self._tries - (now - self._tried_at)), now
        if self._tries >= TRIES_PER_WORKER * self.workers:
            return False
        self._tries += 1
        return True
