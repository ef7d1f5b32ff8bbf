"""Which episodes get in. A full server refuses new episodes at once, so that open ones never suffer."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused, invalid

# Replays are robots in mid-journey, so they get what new episodes must leave free.
REPLAY_HEADROOM = 1.25
NEW_MEMORY_SHARE = 0.75  # times that headroom, it leaves a little for open episodes to grow
TABLE_GROWTH = 2  # a GPU's tables double when they are full, so they may be this many times their contents


@dataclass(eq=False)
class GpuTables:
    """Bytes of the tables in which one bundle keeps its episodes on a GPU. They never shrink."""

    limit: float = math.inf  # what the GPU has room for
    used: int = 0
    peak: int = 0


@dataclass(slots=True, eq=False)
class Reservation:
    """What one episode takes of the server."""

    host_bytes: int
    start_seconds: float  # how long its start is expected to take
    replay: bool
    gpu_bytes: int = 0
    tables: GpuTables = field(default_factory=GpuTables)
    held: bool = False
    starting: bool = False

    @property
    def headroom(self) -> float:
        return REPLAY_HEADROOM if self.replay else 1.0


class Admission:
    def __init__(
        self,
        limits: Limits,
        budget: Callable[[], int],
        lent: Callable[[], int] = int,
        on_change: Callable[[], object] = object,
    ) -> None:
        """`lent` is what the budget lacks while a reload holds two bundles."""
        self._limits, self._budget, self._lent, self._on_change = limits, budget, lent, on_change
        self.episodes = 0
        self.nbytes = 0  # that open episodes take, in main memory and on the GPU
        self.line: deque[tuple[Reservation, asyncio.Future[None]]] = deque()
        self._tables: WeakSet[GpuTables] = WeakSet()  # they go when their bundle does
        self._starting = 0
        self._starting_seconds = 0.0

    @property
    def committed_bytes(self) -> int:
        """With the rows of the GPU's tables that episodes have left, which only later ones can use."""
        return self.nbytes + (sum(each.peak - each.used for each in self._tables) if self._tables else 0)

    def admit(self, wanted: Reservation, wait: bool) -> asyncio.Future[None] | None:
        """Take the reservation now, or give a future that ends when its turn comes. Always `release` it."""
        turn = None
        if (refusal := self.refusal(wanted)) is None:
            self._take(wanted)
        elif not self._fits_alone(wanted, self._budget() + self._lent()):
            raise invalid(
                "This instruction needs more memory than the server has for new episodes, even when it is "
                "empty. Shorten it, or raise the server's --memory-mb."
            )
        elif not wait or len(self.line) >= self._limits.max_episodes or not self._may_wait(wanted):
            raise refusal
        else:
            turn = asyncio.get_running_loop().create_future()
            self.line.insert(0 if wanted.replay else len(self.line), (wanted, turn))
        self._on_change()
        return turn

    def refusal(self, wanted: Reservation) -> Refused | None:
        """Why it would not get in now."""
        refusal = self._obstacle(wanted)
        if refusal is None and self.line and not wanted.replay:
            return Refused("queue", "The server is full: others are waiting their turn.")
        return refusal

    def started(self, reservation: Reservation) -> None:
        if reservation.starting:
            reservation.starting = False
            self._starting -= 1
            self._starting_seconds -= reservation.start_seconds
        self.call_next()

    def resize(self, reservation: Reservation, host_bytes: int, gpu_bytes: int) -> None:
        """An episode that cannot grow here is sent away, and its client replays it where there is room."""
        host, gpu = host_bytes - reservation.host_bytes, gpu_bytes - reservation.gpu_bytes
        if (host > 0 or gpu > 0) and not self._fits(reservation.tables, host, gpu):
            raise Refused("moved", "The server has no memory left for this episode to grow. Replay it.")
        if host or gpu:
            self._count(reservation.tables, host, gpu)
            reservation.host_bytes, reservation.gpu_bytes = host_bytes, gpu_bytes

    def release(self, reservation: Reservation) -> None:
        if reservation.held:
            reservation.held = False
            self.episodes -= 1
            self._count(reservation.tables, -reservation.host_bytes, -reservation.gpu_bytes)
        elif self.line:
            self.line = deque(entry for entry in self.line if entry[0] is not reservation)
        self.started(reservation)

    def call_next(self) -> None:
        while self.line:
            wanted, turn = self.line[0]
            if (obstacle := self._obstacle(wanted)) is None:
                self.line.popleft()
                if not turn.done():
                    self._take(wanted)
                    turn.set_result(None)
            elif self._may_wait(wanted):
                break
            else:  # the budget has shrunk since it came
                self.dismiss_first(obstacle)
        self._on_change()

    def dismiss_first(self, refusal: Refused) -> None:
        _, turn = self.line.popleft()
        if not turn.done():
            turn.set_exception(refusal)

    def _may_wait(self, wanted: Reservation) -> bool:
        """Only for what open episodes will give back, or it would hold up all who come after it."""
        return self.episodes > 0 and self._fits_alone(wanted, self._budget())

    def _fits_alone(self, wanted: Reservation, budget: int) -> bool:
        share, on_gpu = wanted.headroom * NEW_MEMORY_SHARE, TABLE_GROWTH * wanted.gpu_bytes
        return wanted.host_bytes + on_gpu <= share * budget and on_gpu <= share * wanted.tables.limit

    def _take(self, wanted: Reservation) -> None:
        wanted.held = wanted.starting = True
        self.episodes += 1
        self._count(wanted.tables, wanted.host_bytes, wanted.gpu_bytes)
        self._starting += 1
        self._starting_seconds += wanted.start_seconds

    def _count(self, tables: GpuTables, host: int, gpu: int) -> None:
        self.nbytes += host + TABLE_GROWTH * gpu
        if gpu:
            self._tables.add(tables)
            tables.used += TABLE_GROWTH * gpu
            tables.peak = max(tables.peak, tables.used)

    def _fits(self, tables: GpuTables, host: int, gpu: int, share: float = 1.0) -> bool:
        """Whether this much more leaves episodes within their `share` of both memories."""
        budget, on_gpu = self._budget(), tables.used + TABLE_GROWTH * gpu
        return (
            self.nbytes + host + TABLE_GROWTH * gpu <= share * budget
            and on_gpu <= share * tables.limit
            and self.committed_bytes + host + max(on_gpu - tables.peak, 0) <= budget
        )

    def _obstacle(self, wanted: Reservation) -> Refused | None:
        limits, room = self._limits, wanted.headroom
        if self.episodes >= math.ceil(room * limits.max_episodes):
            cause, reason = "episodes", f"it has {self.episodes} open episodes"
        elif not self._fits(wanted.tables, wanted.host_bytes, wanted.gpu_bytes, room * NEW_MEMORY_SHARE):
            cause, reason = "memory", "open episodes hold all its memory"
        elif self._starting >= math.ceil(room * limits.max_queue) or (
            self._starting_seconds > limits.max_queue_seconds and not wanted.replay  # it passes that queue
        ):
            cause, reason = "queue", f"{self._starting} episodes are waiting to start"
        else:
            return None
        return Refused(cause, f"The server is full: {reason}. Try again later, or wait in line (wait=True).")
