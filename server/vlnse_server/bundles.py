"""The bundle that new episodes get, the old ones that open episodes still use, and what they cost."""

import asyncio
import gc
import logging
import time
import weakref

from vlnse.base.errors import InputError
from vlnse.base.machine import return_freed_memory
from vlnse.protocol.sources import Contents, LoadedEnsemble, Source
from vlnse_server.limits import Limits
from vlnse_server.logs import log
from vlnse_server.memory import MB, memory_limit, resident_bytes
from vlnse_server.metrics import Metrics

LOADING = 1.1  # a bundle's memory while it loads, as a multiple of its files
WORKING_BYTES = 32 * MB  # for threads, buffers and a batch's activations
BATCH_COPIES = 32  # a batch pads and copies its episodes' memory
ENCODER_BYTES = 128 * MB  # the activations of a batch of views
PIXEL_BYTES = 12  # while a picture is decoded, converted and cut


class Served:
    """A loaded bundle, with what admission must know before it runs a start."""

    def __init__(self, loaded: LoadedEnsemble, max_picture_pixels: int) -> None:
        self.loaded, self.id, self.weight_bytes, self.precision = (
            loaded,
            loaded.id,
            loaded.weight_bytes,
            loaded.precision,
        )
        self.ensemble, self.encoder, self.spec = loaded.ensemble, loaded.encoder, loaded.spec
        self.episodes = 0

        probe = self.ensemble.tokenize("go on . " * 10, truncate=True)
        began = time.monotonic()
        [state] = self.ensemble.start([probe])
        self.seconds_per_token = (time.monotonic() - began) / probe.length
        self.bytes_per_token = self.ensemble.footprint(state).memory // probe.length
        longest = self.bytes_per_token * max(member.max_tokens for member in self.spec.members)
        self.nbytes = self.weight_bytes + BATCH_COPIES * longest
        if self.encoder:
            self.nbytes += ENCODER_BYTES + PIXEL_BYTES * max_picture_pixels

    def note_start(self, tokens: int, seconds: float) -> None:
        sample = min(seconds / tokens, 3 * self.seconds_per_token)  # one pause must not shut the door
        self.seconds_per_token += 0.2 * (sample - self.seconds_per_token)


class Bundles:
    def __init__(self, source: Source, limits: Limits, metrics: Metrics) -> None:
        self._source, self._metrics = source, metrics
        self._max_picture_pixels = limits.max_picture_pixels
        available, memory_mb = memory_limit(), limits.memory_mb
        self._limit = min(memory_mb * MB, available) if memory_mb else int(0.9 * available)
        self._retired: list[tuple[weakref.ref[Served], str, int]] = []
        self._loading_bytes = 0

        self._base = resident_bytes()
        contents = source.contents()
        self._require(contents, contents.nbytes, self._limit - self._base - WORKING_BYTES)
        self.current = self._load()
        self._base = max(self._base, resident_bytes() - contents.nbytes)
        self._require(contents, self.current.nbytes + 8 * MB, self.episode_budget + self.current.nbytes)
        self._publish()
        metrics.loaded_bundles.set_function(lambda: 1 + len(self._retired))

    @property
    def episode_budget(self) -> int:
        """Bytes that are left for open episodes."""
        bundles = self.current.nbytes + self._loading_bytes + sum(nbytes for *_, nbytes in self._retired)
        return self._limit - self._base - WORKING_BYTES - bundles

    async def reload(self, episode_bytes: int) -> None:
        """Whatever goes wrong, the present bundle goes on serving."""
        try:
            contents = await asyncio.to_thread(self._source.contents)
            if contents.id == self.current.id:
                await asyncio.to_thread(self._source.verify)
                result = "unchanged"
            else:
                needed = int(LOADING * contents.nbytes) + self.current.nbytes - self.current.weight_bytes
                self._require(contents, needed, self.episode_budget - episode_bytes)
                self._loading_bytes = needed
                old, self.current = self.current, await asyncio.to_thread(self._load)
                self._retired.append((weakref.ref(old), old.id, old.nbytes))
                self._publish()
                result = "loaded"
            log("reload", result=result, bundle=self.current.id, provider=self.current.ensemble.provider)
        except Exception as error:
            result = "failed"
            log("reload", logging.ERROR, result=result, bundle=self.current.id, reason=str(error))
        self._loading_bytes = 0
        self._metrics.reloads[result].inc()
        if result == "failed":
            await asyncio.to_thread(_collect)

    async def sweep(self) -> None:
        """Give back old bundles' memory. It counts as free only once the bundle is really gone."""
        if any(getattr(reference(), "episodes", 0) == 0 for reference, *_ in self._retired):
            gone = [entry for entry in self._retired if entry[0]() is None]
            await asyncio.to_thread(_collect)
            for entry in gone:
                self._retired.remove(entry)
                log("unloaded", bundle=entry[1])

    def _load(self) -> Served:
        served = Served(self._source.load(), self._max_picture_pixels)
        return_freed_memory()
        return served

    def _require(self, contents: Contents, needed: int, free: int) -> None:
        if needed > free:
            raise InputError(
                f"Bundle {contents.id} will not fit: it needs {needed // MB} MB, and {max(free, 0) // MB} of "
                f"the server's {self._limit // MB} MB are free. Raise --memory-mb or the container's limit."
            )

    def _publish(self) -> None:
        self._metrics.bundle.clear()
        served = self.current
        self._metrics.bundle.labels(served.id, served.ensemble.provider, served.precision).set(1)


def _collect() -> None:
    gc.collect()
    return_freed_memory()
