"""The bundle that new episodes get, the old ones that open episodes still use, and what they cost."""

import asyncio
import gc
import logging
import time
import weakref
from dataclasses import replace
from typing import Any

from vlnse.base.device_names import gpu_number
from vlnse.base.errors import InputError
from vlnse.base.machine import return_freed_memory, usable_cores
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import EpisodeState, Outcome, Work
from vlnse.protocol.sources import Contents, LoadedEnsemble, Source
from vlnse.world.observation import VIEWS
from vlnse_server.admission import GpuTables
from vlnse_server.limits import Limits
from vlnse_server.logs import log
from vlnse_server.memory import MB, free_gpu_bytes, memory_limit, resident_bytes
from vlnse_server.metrics import Metrics
from vlnse_server.policy import Workload
from vlnse_server.workers.shares import SUPERVISOR_MB

STEP_BATCH, START_BATCH, ENCODE_BATCH = 32, 320, 4  # the most steps, tokens and views, however quick they are
WAITING_VIEWS = 96  # between decoding and encoding

LOADING = 1.1  # a bundle's memory while it loads, as a multiple of its files
WORKING_BYTES = 32 * MB  # for threads, buffers and a batch's activations
VIEW_BYTES = 16 * MB  # the encoder's activations
PIXEL_BYTES = 10  # while a picture is decoded, converted and cut
CUTTING_PIXELS = 1_000_000  # cutting views takes as much memory as decoding this many more
USUAL_CANDIDATES = 8
REQUEST_SHARE = 0.2  # of the memory that bundles leave. Episodes get the rest
GPU_SHARE = 0.8  # of what is free on the GPU, for episodes' tables


class ServedBundle:
    """A loaded bundle, with what admission and the scheduler must know of its costs."""

    def __init__(self, loaded: LoadedEnsemble, limits: Limits, gpu: int = 0) -> None:
        self.loaded, self.id, self.ensemble, spec = loaded, loaded.id, loaded.ensemble, loaded.spec
        self.episodes = 0
        picture_limits = replace(limits, max_message_bytes=limits.max_picture_message_bytes)
        self.limits = picture_limits if loaded.encoder else limits

        cores, parts = usable_cores(), len(self.ensemble.runtimes)
        side_by_side = min(cores, parts)
        self.steps = Workload("step", parts, cores / side_by_side, STEP_BATCH)
        self.starts = Workload("start", parts, cores / side_by_side, START_BATCH)
        self.decodes = Workload("decode", 1, 1, limits.max_picture_pixels + CUTTING_PIXELS)
        self.encodes = Workload("encode", 1, cores, ENCODE_BATCH)

        probe = self.ensemble.tokenize("go on . " * 10, truncate=True)
        began = time.monotonic()
        [state] = self.ensemble.start([probe])
        self._started_at = time.monotonic()
        self._start_seconds, self._start_tokens = self._started_at - began, float(probe.length)
        self.starts.measure(probe.length, self._start_seconds * side_by_side / parts)
        footprint = self.ensemble.footprint(state)
        self.bytes_per_token, self.state_bytes = footprint.memory // probe.length, footprint.state
        # An episode's two states hold three observations between them.
        self.observation_bytes = (
            3 * 4 * spec.features.width * (USUAL_CANDIDATES + VIEWS * spec.needs_panorama)
        )

        # A batch pads and copies its episodes' memory of the text.
        batch_bytes = STEP_BATCH * self.bytes_per_token * max(member.max_tokens for member in spec.members)
        self.nbytes = loaded.weight_bytes + batch_bytes + self.unused_bytes(0, 0)
        if loaded.encoder:
            width, height = loaded.encoder.spec.preprocessing.crop
            self.nbytes += WAITING_VIEWS * 3 * width * height
        self.tables = GpuTables()
        if self.ensemble.on_device and (free := free_gpu_bytes(gpu)) is not None:
            self.tables.limit = GPU_SHARE * free / limits.gpu_sharers - batch_bytes

    @property
    def described(self) -> dict[str, Any]:
        """For the log."""
        return {
            "bundle": self.id,
            "members": len(self.loaded.spec.members),
            "provider": self.ensemble.provider,
            "calibrated": self.loaded.spec.calibration is not None,
        }

    @property
    def seconds_per_token(self) -> float:
        """The pace at which the queue of starts has lately moved, with the steps that ran in between."""
        return self._start_seconds / self._start_tokens

    def note_start(self, tokens: int, queued_at: float) -> None:
        since, self._started_at = max(queued_at, self._started_at), time.monotonic()
        seconds = min(self._started_at - since, 3 * self._start_seconds)  # one pause must not shut the door
        self._start_seconds = 0.97 * self._start_seconds + seconds
        self._start_tokens = 0.97 * self._start_tokens + tokens

    def step_work(self, steps: list[tuple[EpisodeState, ActionSpace]]) -> Work[Outcome]:
        return self.ensemble.step_work(*zip(*steps, strict=True))

    def unused_bytes(self, pixels: int, views: int) -> int:
        """What is kept for pictures beyond those being decoded and encoded now."""
        if self.loaded.encoder is None:
            return 0
        return PIXEL_BYTES * (self.decodes.max_size - pixels) + VIEW_BYTES * (ENCODE_BATCH - views)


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
    def _free(self) -> int:
        bundles = self.current.nbytes + self._loading_bytes + sum(entry[2] for entry in self._retired)
        return self.limit - self._base - WORKING_BYTES - self.slack - bundles

    async def reload(self, episode_bytes: int) -> None:
        """Whatever goes wrong, the present bundle goes on serving."""
        new: ServedBundle | None
        try:
            contents = await asyncio.to_thread(self._source.contents)
            if contents.id == self.current.id:
                await asyncio.to_thread(self._source.verify)
                result = "unchanged"
            else:
                self._weight_bytes += contents.nbytes
                free, old = self.episode_budget - episode_bytes, self.current
                needed = int(LOADING * contents.nbytes) + old.nbytes - old.loaded.weight_bytes
                self._require(contents, needed, free)
                self._loading_bytes = needed
                new = await asyncio.to_thread(self._load)
                self._require(contents, new.nbytes, free)  # only now is it known whether it takes pictures
                self.current = new
                self._retired.append((weakref.ref(old), old.id, old.nbytes, old.loaded.weight_bytes))
                self._publish()
                result = "loaded"
            log("reload", result=result, **self.current.described)
        except Exception as error:
            result = "failed"
            log("reload", logging.ERROR, result=result, bundle=self.current.id, reason=str(error))
        self._loading_bytes, new = 0, None
        self._weight_bytes = self.current.loaded.weight_bytes + sum(entry[3] for entry in self._retired)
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
