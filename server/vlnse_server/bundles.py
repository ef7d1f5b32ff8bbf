"""The bundles that new episodes get, the old ones that open episodes still use, and the memory left over."""

import asyncio
import gc
import logging
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlnse.base.errors import InputError
from vlnse.base.machine import return_freed_memory
from vlnse.protocol.limits import Limits
from vlnse.protocol.sources import BundleSource, Contents, Encoders, Source
from vlnse_server.logs import log
from vlnse_server.memory import MB, memory_limit, resident_bytes
from vlnse_server.metrics import Metrics
from vlnse_server.served import Cost, ServedBundle, serve
from vlnse_server.workers.shares import SUPERVISOR_MB

LOADING = 1.1  # a bundle's memory while it loads, as a multiple of its files
WORKING_BYTES = 32 * MB  # for threads, buffers and a usual batch's activations
REQUEST_SHARE = 0.2  # of the memory that bundles leave. Episodes get the rest
SUFFIX = ".bundle"

# Hears the `listing` of the bundles that this worker found, and of those that it could serve. Says whether
# all workers could serve the same.
Agree = Callable[[str, str], Awaitable[bool]]


@dataclass(frozen=True)
class BundleFolder:
    path: Path
    device: str
    encoders: Encoders

    def sources(self) -> dict[str, Source]:
        try:
            paths = [each for each in sorted(self.path.iterdir()) if each.suffix == SUFFIX]
        except OSError as error:
            raise InputError(f"Cannot read the folder {self.path}: {error.strerror}.") from None
        # Copying from a Mac leaves a hidden file of the same suffix beside each.
        if not (paths := [each for each in paths if not each.name.startswith(".")]):
            raise InputError(f"{self.path} holds no NAME{SUFFIX}. To serve a single bundle, give --bundle.")
        return {each.stem: BundleSource(each, self.device, self.encoders) for each in paths}


class Retired(NamedTuple):
    bundle: weakref.ref[ServedBundle]
    model: str
    id: str
    cost: Cost


class Bundles:
    def __init__(
        self, find: Callable[[], Mapping[str, Source]], limits: Limits, metrics: Metrics, other_bytes: int = 0
    ) -> None:
        """`find` gives what is to be served, by the models' names. `other_bytes` are set aside for others."""
        self._find, self._limits, self._metrics = find, limits, metrics
        available, memory_mb = memory_limit(), limits.memory_mb
        whole = min(memory_mb * MB, available) if memory_mb else int(0.9 * available)
        self._share = (whole - SUPERVISOR_MB * MB) // limits.workers if limits.workers > 1 else whole
        # For the copies of the one request that is being parsed, and what arrives before the guard can act.
        self.slack = max(2 * limits.max_picture_message_bytes, self._share // 20)
        self.current: dict[str, ServedBundle] = {}
        self._retired: list[Retired] = []
        self._loading: dict[str, Cost] = {}

        self._base = resident_bytes() + other_bytes
        loaded = {model: self._load(model, source, source.contents()) for model, source in find().items()}
        # What the libraries have taken as they first ran, and the bundles beyond what is counted for them.
        self._base = max(self._base, resident_bytes() + other_bytes - _held_bytes(self._loading.values()))
        self._switch(loaded)
        needed = _total_bytes(each.cost for each in loaded.values())
        self._require(self.listing, needed + self.max_message_bytes + 8 * MB, self._free + needed)
        metrics.loaded_bundles.set_function(lambda: len(self.current) + len(self._retired))

    @property
    def listing(self) -> str:
        """Equal only if the same bundles are served under the same names."""
        return _listing({model: each.id for model, each in self.current.items()})

    @property
    def episode_budget(self) -> int:
        """Bytes for open episodes."""
        return self._free - self.request_budget

    @property
    def request_budget(self) -> int:
        """Bytes for large requests, from their arrival to their answer."""
        return max(self.max_message_bytes, int(REQUEST_SHARE * self._free))

    async def reload(self, episode_bytes: int, agree: Agree | None = None) -> None:
        """Whatever goes wrong with a model, here or in another worker, its present bundle goes on serving."""
        found, wanted, reasons = await self._load_changes(episode_bytes)
        ids = {model: each.id for model, each in wanted.items()}
        if agree and not await agree(_listing(found), _listing(ids)):
            changed = (m for m in {*wanted, *self.current} if wanted.get(m) is not self.current.get(m))
            reason = "Another worker could not load it, and all must serve the same bundle."
            wanted, reasons = self.current, dict.fromkeys(changed, reason) | reasons
        old = {model: each.id for model, each in self.current.items()}
        self._switch(wanted)
        for model in sorted({*old, *wanted, *reasons}):
            if model in reasons:
                result, fields = (
                    "failed",
                    {"model": model, "bundle": old.get(model), "reason": reasons[model]},
                )
            elif model in wanted:
                result = "unchanged" if wanted[model].id == old.get(model) else "loaded"
                fields = wanted[model].described
            else:
                result, fields = "retired", {"model": model, "bundle": old[model]}
            self._metrics.reloads[result].inc()
            log("reload", logging.ERROR if model in reasons else logging.INFO, None, result=result, **fields)
        if reasons:
            await asyncio.to_thread(_collect)

    async def sweep(self) -> None:
        """Give back old bundles' memory. It counts as free only once the bundle is really gone."""
        if any(getattr(each.bundle(), "episodes", 0) == 0 for each in self._retired):
            gone = [each for each in self._retired if each.bundle() is None]
            await asyncio.to_thread(_collect)
            for each in gone:
                self._retired.remove(each)
                log("unloaded", model=each.model, bundle=each.id)
            self._count()

    def open_episodes(self) -> Counter[str]:
        """By model."""
        counts = Counter[str]()
        for each in (*self.current.values(), *filter(None, [old.bundle() for old in self._retired])):
            counts[each.model] += each.episodes
        return counts

    async def _load_changes(
        self, episode_bytes: int
    ) -> tuple[dict[str, str | None], dict[str, ServedBundle], dict[str, str]]:
        """By model: the id on the disk, the bundle to serve, and why that is not the one on the disk."""
        try:
            sources = await asyncio.to_thread(self._find)
        except Exception as error:
            return {}, self.current, dict.fromkeys(self.current, str(error))
        found, reasons = dict[str, str | None].fromkeys(sources), {}
        wanted = {model: each for model, each in self.current.items() if model in sources}
        for model, source in sources.items():
            try:
                contents = await asyncio.to_thread(source.contents)
                found[model] = contents.id
                if model in wanted and wanted[model].id == contents.id:
                    await asyncio.to_thread(source.verify)
                else:
                    wanted[model] = await asyncio.to_thread(
                        self._load, model, source, contents, episode_bytes
                    )
                    found[model] = wanted[model].id
            except Exception as error:
                reasons[model] = str(error)
        return found, wanted, reasons

    def _load(self, model: str, source: Source, contents: Contents, episode_bytes: int = 0) -> ServedBundle:
        """Beside all that is loaded, and the open episodes' bytes."""
        self._count()
        before, shared_before = _total_bytes(self._costs()), self.limit
        free = self.episode_budget - episode_bytes if self.current else self._free

        def reserve(cost: Cost) -> None:
            self._loading[model] = cost
            self._require(
                _listing({model: contents.id}), _total_bytes(self._costs()) - before, free, shared_before
            )
            self._count()

        try:
            reserve(Cost(contents, int((LOADING - 1) * contents.nbytes), 0))
            served = serve(model, source.load(), self._limits, self._metrics)
            return_freed_memory()
            reserve(served.cost)
        except BaseException:
            del self._loading[model]
            self._count()
            raise
        return served

    def _switch(self, wanted: dict[str, ServedBundle]) -> None:
        for model, old in self.current.items():
            if wanted.get(model) is not old:
                self._retired.append(Retired(weakref.ref(old), model, old.id, old.cost))
        # Only the last to load saw how much of the GPU all the weights leave.
        if new := [each for model, each in wanted.items() if self.current.get(model) is not each]:
            room = min(each.tables.limit for each in new) / len(wanted)
            for each in wanted.values():
                each.tables.limit = each.tables.peak + room
        self.current, self._loading = wanted, {}
        self._count()
        self._metrics.publish_bundles(wanted.values())

    def _costs(self) -> list[Cost]:
        served = [each.cost for each in self.current.values()]
        return [*served, *(each.cost for each in self._retired), *self._loading.values()]

    def _count(self) -> None:
        """Admission asks for these figures at every episode, so they are worked out when they change."""
        costs, served = self._costs(), self.current.values()
        self.limit = self._share + self._others_pay(costs)  # bytes that this process may have resident
        self._free = self.limit - self._base - WORKING_BYTES - self.slack - _total_bytes(costs)
        # Of the bundles that are loading or retired.
        self.passing_bytes = _total_bytes(costs) - _total_bytes(each.cost for each in served)
        self.max_message_bytes = max((each.limits.max_message_bytes for each in served), default=0)
        self.takes_pictures = any(each.loaded.encoder for each in served)

    def _others_pay(self, costs: Iterable[Cost]) -> int:
        """Shared weights count in full in each worker's resident memory, but are there only once."""
        share = 1 - 1 / self._limits.workers if self._limits.shares_weights else 0.0
        return int(share * _weight_bytes(costs))

    def _require(self, name: str, needed: int, free: int, limit_before: int | None = None) -> None:
        limit = self._share + self._others_pay(self._costs())
        free += limit - (limit_before or limit)
        if needed > free:
            owner, more = (
                ("each worker's", ", or lower --workers")
                if self._limits.workers > 1
                else ("the server's", "")
            )
            raise InputError(
                f"Bundle {name} will not fit: it needs {needed // MB} MB, and {max(free, 0) // MB} of "
                f"{owner} {limit // MB} MB are free. Raise --memory-mb or the container's limit{more}."
            )


def _weight_bytes(costs: Iterable[Cost]) -> int:
    """An encoder counts once, however many bundles have it."""
    contents = [each.contents for each in costs]
    encoders = {key: size for each in contents for key, size in each.encoders.items()}
    return sum(each.nbytes - sum(each.encoders.values()) for each in contents) + sum(encoders.values())


def _held_bytes(costs: Iterable[Cost]) -> int:
    return _weight_bytes(costs := list(costs)) + sum(each.overhead_bytes for each in costs)


def _total_bytes(costs: Iterable[Cost]) -> int:
    """Bundles take turns on the same cores, so one room for a batch serves them all."""
    return _held_bytes(costs := list(costs)) + max((each.batch_bytes for each in costs), default=0)


def _listing(ids: Mapping[str, str | None]) -> str:
    return ", ".join(f"{found} ({model})" for model, found in sorted(ids.items()))


def _collect() -> None:
    gc.collect()
    return_freed_memory()
