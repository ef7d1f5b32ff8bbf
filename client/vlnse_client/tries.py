"""One call's search for a server: which to try next, how soon, and when to give up."""

from __future__ import annotations

import random
import time
from collections.abc import Collection

from vlnse_client.connections import TRIES_PER_WORKER
from vlnse_client.episode_stream import EpisodeStream
from vlnse_client.errors import (
    BundleMismatch,
    DeadlineExceeded,
    InvalidInput,
    ModelFailure,
    ServerFull,
    Unavailable,
    Unreachable,
    VlnseError,
)
from vlnse_client.transport import Transport

# One address may be a balancer. If a third of its replicas would take the episode, this many tries miss them
# all once in 17,000 calls.
TRIES_WHEN_REFUSED = 24
FIRST_PAUSE, LONGEST_PAUSE = 0.025, 2.0  # seconds between rounds


class Tries:
    """A round tries each address once. A *refusal* is a failure that waiting will not mend."""

    def __init__(self, transport: Transport, begun: bool, wait: bool, patient: bool) -> None:
        """Unless it is `patient`, it does not wait for servers that are down."""
        self._transport, self._begun, self._wait, self._patient = transport, begun, wait, patient
        self._count = len(transport.addresses)
        self._untried: list[str] = []
        self._errors: dict[str, VlnseError] = {}  # the last at each address
        self._rounds = self._failures = self._redirections = 0
        self._workers: Collection[int] = ()  # that have room, at the next address

    @property
    def joins_line(self) -> bool:
        """It looks for room everywhere before it waits in one server's line."""
        return self._wait and (self._rounds > 1 or self._count == 1)

    async def next_stream(self, deadline: float) -> EpisodeStream:
        if not self._untried:
            if self._rounds:
                self._give_up_if_pointless()
                await self._pause(deadline)
            self._untried, self._rounds, self._redirections = self._transport.rotation(), self._rounds + 1, 0
        workers, self._workers = self._workers, ()
        return EpisodeStream(self._transport, self._untried.pop(0), workers, bool(self._refusals()))

    def failed(self, stream: EpisodeStream, error: VlnseError) -> None:
        ending, retries = stream.ending, self._transport.retries
        if ending and ending.workers_with_room and self._redirections < TRIES_PER_WORKER * ending.workers:
            self._redirections, self._workers = self._redirections + 1, ending.workers_with_room
            self._untried.insert(0, stream.address)
            return
        if isinstance(error, Unavailable):
            self._transport.shun(stream.address)
        elif self._begun and isinstance(error, (InvalidInput, ModelFailure)):  # another server has taken it
            error = BundleMismatch(f"{stream.address} cannot take over this episode. {error}")
        self._errors[stream.address] = error.with_traceback(None)  # which would keep the dead stream
        self._failures += 1
        if retries is not None and self._failures > retries * self._count:
            # A server's own word says the most.
            raise next((each for each in self._latest if not isinstance(each, Unreachable)), error) from None

    def explain(self, late: DeadlineExceeded) -> None:
        """Raises an error that says more, if there is one."""
        if verdict := self._verdict():
            raise verdict from None
        if self._latest:
            raise DeadlineExceeded(f"{late} Before that: {self._causes()}") from self._latest[-1]

    @property
    def _latest(self) -> list[VlnseError]:
        return list(self._errors.values())

    def _refusals(self) -> list[VlnseError]:
        return [each for each in self._latest if not isinstance(each, (Unavailable, ServerFull))]

    def _verdict(self) -> VlnseError | None:
        """On a new episode, which has nothing to lose, and whose input or token is probably just bad."""
        if self._begun or any(isinstance(each, ServerFull) for each in self._latest):
            return None
        return next((each for each in self._refusals() if not isinstance(each, BundleMismatch)), None)

    def _give_up_if_pointless(self) -> None:
        latest, refusals = self._latest, self._refusals()
        full = [each for each in latest if isinstance(each, ServerFull)]
        if full and not (self._begun or self._wait):
            raise full[0]
        if verdict := self._verdict():
            raise verdict
        if not (self._transport.reached or self._wait) and all(isinstance(e, Unreachable) for e in latest):
            raise latest[0]  # probably a wrong address, which waiting will not mend
        is_hopeless = len(refusals) == len(latest) or (refusals and not (self._patient or full))
        if is_hopeless and self._failures >= TRIES_WHEN_REFUSED:
            raise refusals[0]

    async def _pause(self, deadline: float) -> None:
        is_searching = self._refusals() and self._failures < TRIES_WHEN_REFUSED
        longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** (0 if is_searching else min(self._rounds, 10)))
        pause, left = longest * random.uniform(0.5, 1.0), deadline - time.monotonic()
        await self._transport.sleep(max(0.0, min(pause, left)))
        if pause >= left:
            raise DeadlineExceeded(
                f"No server answered within the call's deadline. {self._causes()}"
            ) from self._latest[-1]

    def _causes(self) -> str:
        return " ".join(dict.fromkeys(map(str, self._latest)))
