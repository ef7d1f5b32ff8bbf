"""Which episodes get in. A full server refuses new episodes at once, so that open ones never suffer."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused, invalid

# Replays are robots in mid-journey, so they get what new episodes must leave free.
REPLAY_HEADROOM = 1.25
NEW_MEMORY_SHARE = 0.75  # times that headroom, it leaves a little for open episodes to grow
TABLE_GROWTH = 2  # a GPU's tables double when they are full, so they may be this many times their contents
# Where there are several, no client or model may hold more than this many times what is still free. So one
# that is busy alone gets three quarters or two thirds of a limit, and there is always room for another.
CLIENT_RATIO, MODEL_RATIO = 3, 2


@dataclass(eq=False)
class GpuTables:
    """Bytes of the tables in which one bundle keeps its episodes on a GPU. They never shrink."""

    limit: float = math.inf  # what the GPU has room for
    used: int = 0
    peak: int = 0


class Share(NamedTuple):
    """What a client may hold, on all models or on one."""

    client: str | None
    model: str | None
    ratio: float = math.inf
    max_episodes: float = math.inf


@dataclass(slots=True)
class Usage:
    episodes: int = 0
    nbytes: int = 0  # in main memory and on the GPU
    starting: int = 0
    starting_seconds: float = 0.0


@dataclass(slots=True, eq=False)
class Reservation:
    """What one episode takes of the server."""

    host_bytes: int
    start_seconds: float  # how long its start is expected to take
    replay: bool
    gpu_bytes: int = 0
    tables: GpuTables = field(default_factory=GpuTables)
    shares: tuple[Share, ...] = ()
    accounts: list[Usage] = field(default_factory=list)  # in which it counts, while it is held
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
        self.total = Usage()
        self.usage: dict[tuple[str | None, str | None], Usage] = {}  # by a Share's client and model
        # One line for each client and model, so that one at its share holds up no other.
        self._lines: dict[tuple[Share, ...], deque[tuple[Reservation, asyncio.Future[None]]]] = {}
        self._is_awaited = False  # whether someone in line waits for the server, and not for its own share
        self._tables: WeakSet[GpuTables] = WeakSet()  # they go when their bundle does

    @property
    def waiting(self) -> int:
        return sum(map(len, list(self._lines.values())))

    @property
    def committed_bytes(self) -> int:
        """With the rows of the GPU's tables that episodes have left, which only later ones can use."""
        return self.total.nbytes + (
            sum(each.peak - each.used for each in self._tables) if self._tables else 0
        )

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
        elif not wait or self.waiting >= self._limits.max_episodes or not self._may_wait(wanted):
            raise refusal
        else:
            turn, line = (
                asyncio.get_running_loop().create_future(),
                self._lines.setdefault(wanted.shares, deque()),
            )
            line.insert(0 if wanted.replay else len(line), (wanted, turn))
            self._is_awaited |= line[0][0] is wanted and not self._used_up(wanted)
        self._on_change()
        return turn

    def refusal(self, wanted: Reservation) -> Refused | None:
        """Why it would not get in now."""
        refusal = self._obstacle(wanted)
        if refusal is None and not wanted.replay and (self._is_awaited or wanted.shares in self._lines):
            return Refused("queue", "The server is full: others are waiting their turn.")
        return refusal

    def started(self, reservation: Reservation) -> None:
        if reservation.starting:
            reservation.starting = False
            for account in reservation.accounts:
                account.starting -= 1
                account.starting_seconds -= reservation.start_seconds
        self.call_next()

    def resize(self, reservation: Reservation, host_bytes: int, gpu_bytes: int) -> None:
        """An episode that cannot grow here is sent away, and its client replays it where there is room."""
        host, gpu = host_bytes - reservation.host_bytes, gpu_bytes - reservation.gpu_bytes
        if (host > 0 or gpu > 0) and not self._fits(reservation.tables, host, gpu):
            raise Refused("moved", "The server has no memory left for this episode to grow. Replay it.")
        if host or gpu:
            self._count(reservation, host, gpu)
            reservation.host_bytes, reservation.gpu_bytes = host_bytes, gpu_bytes

    def release(self, reservation: Reservation) -> None:
        for account in reservation.accounts:
            account.episodes -= 1
        if reservation.accounts:
            self._count(reservation, -reservation.host_bytes, -reservation.gpu_bytes)
        elif line := self._lines.get(reservation.shares):
            self._lines[reservation.shares] = deque(entry for entry in line if entry[0] is not reservation)
        self.started(reservation)
        reservation.accounts = []

    def call_next(self, why_leave: Callable[[Reservation], Refused | None] = lambda _: None) -> None:
        """The lines take turns. Whoever is first in one is sent away if there is a reason `why_leave`."""
        self._is_awaited, turns = False, deque(self._lines)
        while turns:
            if not (line := self._lines[shares := turns.popleft()]):
                del self._lines[shares]
                continue
            wanted, turn = line[0]
            reason = why_leave(wanted)
            obstacle = reason or self._obstacle(wanted)
            if obstacle and not reason and self._may_wait(wanted):  # or the budget has shrunk since it came
                self._is_awaited |= not self._used_up(wanted)
                continue
            line.popleft()
            self._lines[shares] = self._lines.pop(shares)
            turns.append(shares)
            if obstacle and not turn.done():
                turn.set_exception(obstacle)
            elif not turn.done():
                self._take(wanted)
                turn.set_result(None)
        self._on_change()

    def _may_wait(self, wanted: Reservation) -> bool:
        """Only for what open episodes will give back, or it would hold up all who come after it."""
        return self.total.episodes > 0 and self._fits_alone(wanted, self._budget())

    def _fits_alone(self, wanted: Reservation, budget: int) -> bool:
        share, on_gpu = wanted.headroom * NEW_MEMORY_SHARE, TABLE_GROWTH * wanted.gpu_bytes
        return wanted.host_bytes + on_gpu <= share * budget and on_gpu <= share * wanted.tables.limit

    def _take(self, wanted: Reservation) -> None:
        wanted.accounts = [self.total, *(self.usage.setdefault(each[:2], Usage()) for each in wanted.shares)]
        wanted.starting = True
        for account in wanted.accounts:
            account.episodes += 1
            account.starting += 1
            account.starting_seconds += wanted.start_seconds
        self._count(wanted, wanted.host_bytes, wanted.gpu_bytes)

    def _count(self, reservation: Reservation, host: int, gpu: int) -> None:
        for account in reservation.accounts:
            account.nbytes += host + TABLE_GROWTH * gpu
        if gpu:
            self._tables.add(tables := reservation.tables)
            tables.used += TABLE_GROWTH * gpu
            tables.peak = max(tables.peak, tables.used)

    def _fits(self, tables: GpuTables, host: int, gpu: int, share: float = 1.0) -> bool:
        """Whether this much more leaves episodes within their `share` of both memories."""
        budget, on_gpu = self._budget(), tables.used + TABLE_GROWTH * gpu
        return (
            self.total.nbytes + host + TABLE_GROWTH * gpu <= share * budget
            and on_gpu <= share * tables.limit
            and self.committed_bytes + host + max(on_gpu - tables.peak, 0) <= budget
        )

    def _obstacle(self, wanted: Reservation) -> Refused | None:
        limits, room, total = self._limits, wanted.headroom, self.total
        if total.episodes >= math.ceil(room * limits.max_episodes):
            cause, reason = "episodes", f"it has {total.episodes} open episodes"
        elif not self._fits(wanted.tables, wanted.host_bytes, wanted.gpu_bytes, room * NEW_MEMORY_SHARE):
            cause, reason = "memory", "open episodes hold all its memory"
        elif total.starting >= math.ceil(room * limits.max_queue) or (
            total.starting_seconds > limits.max_queue_seconds and not wanted.replay  # it passes that queue
        ):
            cause, reason = "queue", f"{total.starting} episodes are waiting to start"
        elif used_up := self._used_up(wanted):
            holder = "this token" if used_up.model is None else f"the model {used_up.model!r}"
            episodes = self.usage[used_up[:2]].episodes
            cause, reason = "share", f"{holder} has its share of it, with {episodes} open episodes"
        else:
            return None
        return Refused(cause, f"The server is full: {reason}. Try again later, or wait in line (wait=True).")

    def _used_up(self, wanted: Reservation) -> Share | None:
        return next((each for each in wanted.shares if self._is_used_up(each, wanted)), None)

    def _is_used_up(self, share: Share, wanted: Reservation) -> bool:
        if not (own := self.usage.get(share[:2])) or not own.episodes:
            return False
        limits, room, total = self._limits, wanted.headroom, self.total
        if own.episodes >= room * share.max_episodes:
            return True
        if share.ratio == math.inf:
            return False
        nbytes = wanted.host_bytes + TABLE_GROWTH * wanted.gpu_bytes
        demands: list[tuple[float, float, float]] = [  # what it holds, what it wants, and what is free
            (own.episodes, 1, math.ceil(room * limits.max_episodes) - total.episodes),
            (own.nbytes, nbytes, room * NEW_MEMORY_SHARE * self._budget() - total.nbytes),
            (own.starting, 1, math.ceil(room * limits.max_queue) - total.starting),
        ]
        if own.starting and not wanted.replay:
            free = limits.max_queue_seconds - total.starting_seconds
            demands.append((own.starting_seconds, wanted.start_seconds, free))
        return any(held and held + more > share.ratio * (free - more) for held, more, free in demands)
