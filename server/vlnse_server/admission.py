"""Who gets a place. A full server refuses new episodes at once, so that open ones never suffer."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from vlnse.protocol.refusals import Refused
from vlnse_server.limits import Limits

# Replays are robots in mid-journey, so they get what new episodes must leave free.
REPLAY_HEADROOM = 1.25
NEW_MEMORY_SHARE = 0.75  # times that headroom, it leaves a little for open episodes to grow


@dataclass(slots=True, eq=False)
class Place:
    nbytes: int
    start_seconds: float  # how long its start is expected to take
    replay: bool
    held: bool = False
    starting: bool = False


class Admission:
    def __init__(self, limits: Limits, budget: Callable[[], int]) -> None:
        self._limits, self._budget = limits, budget
        self.episodes = 0
        self.nbytes = 0
        self.line: deque[tuple[Place, asyncio.Future[None]]] = deque()
        self._starting = 0
        self._starting_seconds = 0.0

    def admit(self, place: Place, wait: bool) -> asyncio.Future[None] | None:
        """Take the place now, or give a future that ends when its turn comes. Always `release` it."""
        refusal = self._obstacle(place)
        if refusal is None and self.line and not place.replay:
            refusal = Refused("queue", "The server is full: others are waiting their turn.")
        if refusal is None:
            self._take(place)
            return None
        if not wait or len(self.line) >= self._limits.max_episodes:
            raise refusal
        turn = asyncio.get_running_loop().create_future()
        self.line.insert(0 if place.replay else len(self.line), (place, turn))
        return turn

    def started(self, place: Place) -> None:
        if place.starting:
            place.starting = False
            self._starting -= 1
            self._starting_seconds -= place.start_seconds
        self.call_next()

    def resize(self, place: Place, nbytes: int) -> None:
        growth = nbytes - place.nbytes
        if growth > 0 and self.nbytes + growth > self._budget():
            raise Refused("memory", "The server has no memory left for this episode to grow.")
        self.nbytes += growth
        place.nbytes = nbytes

    def release(self, place: Place) -> None:
        if place.held:
            place.held = False
            self.episodes -= 1
            self.nbytes -= place.nbytes
        elif self.line:
            self.line = deque(entry for entry in self.line if entry[0] is not place)
        self.started(place)

    def call_next(self) -> None:
        while self.line and self._obstacle(self.line[0][0]) is None:
            place, turn = self.line.popleft()
            if not turn.done():
                self._take(place)
                turn.set_result(None)

    def dismiss_line(self, cause: str, message: str) -> None:
        while self.line:
            _, turn = self.line.popleft()
            if not turn.done():
                turn.set_exception(Refused(cause, message))

    def _take(self, place: Place) -> None:
        place.held = place.starting = True
        self.episodes += 1
        self.nbytes += place.nbytes
        self._starting += 1
        self._starting_seconds += place.start_seconds

    def _obstacle(self, place: Place) -> Refused | None:
        limits, room = self._limits, REPLAY_HEADROOM if place.replay else 1.0
        if self.episodes >= math.ceil(room * limits.max_episodes):
            cause, reason = "episodes", f"it has {self.episodes} open episodes"
        elif self.nbytes + place.nbytes > room * NEW_MEMORY_SHARE * self._budget():
            cause, reason = "memory", "open episodes hold all its memory"
        elif self._starting >= math.ceil(room * limits.max_queue) or (
            self._starting_seconds > limits.max_queue_seconds and not place.replay  # replays go first
        ):
            cause, reason = "queue", f"{self._starting} episodes are waiting to start"
        else:
            return None
        return Refused(cause, f"The server is full: {reason}. Try again later, or wait in line (wait=True).")
