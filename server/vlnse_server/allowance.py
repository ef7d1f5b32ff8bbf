"""A semaphore for amounts, such as bytes. Those who wait are served in order."""

import asyncio
from collections import deque
from collections.abc import Callable


class Allowance:
    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self.used = 0
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    def fits(self, amount: int) -> bool:
        """One that is larger than the whole gets in alone, or it would wait for ever."""
        return not self.used or self.used + amount <= self._capacity()

    async def take(self, amount: int) -> None:
        if not self._line and self.fits(amount):
            self.used += amount
            return
        turn = asyncio.get_running_loop().create_future()
        self._line.append((amount, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.give_back(0 if turn.cancelled() else amount)
            raise

    def give_back(self, amount: int) -> None:
        self.used -= amount
        while self._line and (self._line[0][1].done() or self.fits(self._line[0][0])):
            wanted, turn = self._line.popleft()
            if not turn.done():
                self.used += wanted
                turn.set_result(None)
