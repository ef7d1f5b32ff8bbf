"""The bundle that new episodes get, the old ones that open episodes still use, and the memory left over."""

import asyncio
import gc
import logging
import weakref
from collections.abc import Awaitable, Callable

from vlnse.base.device_names import gpu_number
from vlnse.base.errors import InputError
from vlnse.base.machine import return_freed_memory
from vlnse.protocol.limits import Limits
from vlnse.protocol.sources import Contents, Source
from vlnse_server.logs import log
from vlnse_server.memory import MB, memory_limit, resident_bytes
from vlnse_server.metrics import Metrics
from vlnse_server.served import ServedBundle
from vlnse_server.workers.shares import SUPERVISOR_MB

LOADING = 1.1  # a bundle's memory while it loads, as a multiple of its files
WORKING_BYTES = 32 * MB  # for threads, buffers and a usual batch's activations
REQUEST_SHARE = 0.2  # of the memory that bundles leave. Episodes get the rest

# Hears which bundle this worker found, and whether it could serve it. Says whether all workers can.
Agree = Callable[[str | None, bool], Awaitable[bool]]


class Bundles:
    def __init__(self, source: Source, limits: Limits, metrics: Metrics, other_bytes: int = 0) -> None:
        """`other_bytes` are set aside for something else."""
        self._source, self._limits, self._metrics = source, limits, metrics
        available, memory_mb = memory_limit(), limits.memory_mb
        whole = min(memory_mb * MB, available) if memory_mb else int(0.9 * available)
        self._share = (whole - SUPERVISOR_MB * MB) // limits.workers if limits.workers > 1 else whole
        # Shared weights count in full in each worker's resident memory, but are there only once.
        self._others_pay = 1 - 1 / limits.workers if limits.shares_weights else 0.0
        # For the copies of the one request that is being parsed, and what arrives before the guard can act.
        self.slack = max(2 * limits.max_picture_message_bytes, self._share // 20)
        self._retired: list[tuple[weakref.ref[ServedBundle], str, int, int]] = []  # id, bytes, weights' bytes
        self._loading_bytes = 0

        self._base = resident_bytes() + other_bytes
        contents = source.contents()
        self._weight_bytes = contents.nbytes  # of all bundles that are loaded or loading
        self._require(contents, contents.nbytes, self.limit - self._base - WORKING_BYTES - self.slack)
        self.current = self._load()
        self._base = max(self._base, resident_bytes() + other_bytes - contents.nbytes)
        needed = self.current.nbytes + self.current.limits.max_message_bytes + 8 * MB
        self._require(contents, needed, self._free + self.current.nbytes)
        self._publish()
        metrics.loaded_bundles.set_function(lambda: 1 + len(self._retired))

    @property
    def limit(self) -> int:
        """Bytes that this process may have resident."""
        return self._share + int(self._others_pay * self._weight_bytes)

    @property
    def episode_budget(self) -> int:
        """Bytes for open episodes."""
        return self._free - self.request_budget

    @property
    def request_budget(self) -> int:
        """Bytes for large requests, from their arrival to their answer."""
        return max(self.current.limits.max_message_bytes, int(REQUEST_SHARE * self._free))

    @property
    def passing_bytes(self) -> int:
        """Of the bundles that are loading or retired."""
        return self._loading_bytes + sum(entry[2] for entry in self._retired)

    @property
    def _free(self) -> int:
        return self.limit - self._base - WORKING_BYTES - self.slack - self.current.nbytes - self.passing_bytes

    async def reload(self, episode_bytes: int, agree: Agree | None = None) -> None:
        """Whatever goes wrong, here or in another worker, the present bundle goes on serving."""
        found = new = reason = None
        try:
            contents = await asyncio.to_thread(self._source.contents)
            found = contents.id
            if found == self.current.id:
                await asyncio.to_thread(self._source.verify)
            else:
                self._weight_bytes += contents.nbytes
                new = await self._load_beside(contents, self.episode_budget - episode_bytes)
                found = new.id
        except Exception as error:
            reason = str(error)
        if agree and not await agree(found, reason is None) and reason is None:
            new, reason = None, "Another worker could not load it, and all must serve the same bundle."
        result = "failed" if reason is not None else "loaded" if new else "unchanged"
        if new:
            old, self.current = self.current, new
            self._retired.append((weakref.ref(old), old.id, old.nbytes, old.loaded.weight_bytes))
            self._publish()
        self._loading_bytes = 0
        self._weight_bytes = self.current.loaded.weight_bytes + sum(entry[3] for entry in self._retired)
        self._metrics.reloads[result].inc()
        if reason is None:
            log("reload", result=result, **self.current.described)
        else:
            log("reload", logging.ERROR, result=result, bundle=self.current.id, reason=reason)
            await asyncio.to_thread(_collect)

    async def _load_beside(self, contents: Contents, free: int) -> ServedBundle:
        needed = int(LOADING * contents.nbytes) + self.current.nbytes - self.current.loaded.weight_bytes
        self._require(contents, needed, free)
        self._loading_bytes = needed
        new = await asyncio.to_thread(self._load)
        self._require(contents, new.nbytes, free)  # only now is it known whether it takes pictures
        self._loading_bytes = new.nbytes
        return new

    async def sweep(self) -> None:
        """Give back old bundles' memory. It counts as free only once the bundle is really gone."""
        if any(getattr(reference(), "episodes", 0) == 0 for reference, *_ in self._retired):
            gone = [entry for entry in self._retired if entry[0]() is None]
            await asyncio.to_thread(_collect)
            for entry in gone:
                self._retired.remove(entry)
                self._weight_bytes -= entry[3]
                log("unloaded", bundle=entry[1])

    def _load(self) -> ServedBundle:
        served = ServedBundle(self._source.load(), self._limits, gpu_number(self._source.device) or 0)
        return_freed_memory()
        return served

    def _require(self, contents: Contents, needed: int, free: int) -> None:
        if needed > free:
            owner, more = (
                ("each worker's", ", or lower --workers")
                if self._limits.workers > 1
                else ("the server's", "")
            )
            raise InputError(
                f"Bundle {contents.id} will not fit: it needs {needed // MB} MB, and {max(free, 0) // MB} of "
                f"{owner} {self.limit // MB} MB are free. Raise --memory-mb or the container's limit{more}."
            )

    def _publish(self) -> None:
        self._metrics.bundle.clear()
        served = self.current
        self._metrics.bundle.labels(served.id, served.ensemble.provider, served.loaded.precision).set(1)


def _collect() -> None:
    gc.collect()
    return_freed_memory()
