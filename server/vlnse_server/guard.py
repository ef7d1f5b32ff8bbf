"""Keeps the process within its limit while requests arrive, which gRPC does not let us count or pause."""

import asyncio
import logging
import math
import time

from vlnse.base.machine import return_freed_memory
from vlnse.protocol.limits import Limits
from vlnse_server.allowance import Allowance
from vlnse_server.bundles import Bundles
from vlnse_server.logs import log
from vlnse_server.memory import MB, resident_bytes
from vlnse_server.runner import Runner
from vlnse_server.served import unused_picture_bytes
from vlnse_server.stream import ClientStream

NO_ROOM = "The server has no memory left for the requests that are arriving. Replay the episode."
FASTEST_ARRIVAL = 8000 * MB  # a second. The guard looks again before this could use up what is free
SHORTEST_PAUSE, LONGEST_PAUSE = 0.004, 0.1  # seconds
TRIM_SECONDS = 0.02
FULL_SECONDS = 30.0  # for which streams that begin after an overflow are read in turns


class MemoryGuard:
    def __init__(self, limits: Limits, bundles: Bundles, runner: Runner, streams: set[ClientStream]) -> None:
        self._limits, self._bundles, self._runner, self._streams = limits, bundles, runner, streams
        self.requests = Allowance(lambda: bundles.request_budget)  # bytes of large requests
        self._full_at = self._trimmed_at = -math.inf

    @property
    def lately_full(self) -> bool:
        return time.monotonic() < self._full_at + FULL_SECONDS

    @property
    def usual_request_bytes(self) -> int:
        return self._bundles.max_message_bytes // 4

    def note_full(self) -> None:
        self._full_at = time.monotonic()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.check() / FASTEST_ARRIVAL, SHORTEST_PAUSE), LONGEST_PAUSE))

    def check(self) -> int:
        """Returns the bytes that are free. If there are none, it ends the streams that may be the cause."""
        bundles = self._bundles
        ceiling = bundles.limit - bundles.slack
        if bundles.takes_pictures:
            ceiling -= unused_picture_bytes(self._limits, *self._runner.picture_work())
        if (free := ceiling - resident_bytes()) > 0 or time.monotonic() < self._trimmed_at + TRIM_SECONDS:
            return free
        return_freed_memory()
        self._trimmed_at, resident = time.monotonic(), resident_bytes()
        if resident > ceiling:
            reading = [stream for stream in self._streams if stream.reading]
            suspects = [stream for stream in reading if stream.unannounced]
            if not suspects and resident > bundles.limit - bundles.slack:  # somebody has broken the rules
                suspects = reading
            for stream in suspects:
                stream.interrupt("moved", NO_ROOM)
            if suspects:
                self.note_full()
                log("memory_full", logging.WARNING, streams_ended=len(suspects), resident_mb=resident // MB)
        return ceiling - resident
