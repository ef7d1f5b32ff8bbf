"""One Plan call. It takes an episode's place, and has the scheduler compute each round of its search."""

import asyncio
import time

from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import EpisodeState, Outcome
from vlnse.planning.routes import NotFiniteError, Route
from vlnse.protocol.navigation import Step
from vlnse.protocol.plans import Planning
from vlnse.protocol.refusals import Refused
from vlnse_client import navigator_pb2 as wire
from vlnse_server.journal import Journal
from vlnse_server.replica import Replica
from vlnse_server.scheduler import Job
from vlnse_server.served import ServedEnsemble
from vlnse_server.stream import ClientStream


class PlanCall:
    def __init__(
        self, replica: Replica, bundle: ServedEnsemble, asked: wire.PlanRequest, journal: Journal
    ) -> None:
        self._replica, self._bundle, self._journal, self._waits = replica, bundle, journal, asked.wait
        self._planning = Planning(asked, bundle.loaded, bundle.limits)
        self._reservation = bundle.plan_reservation(self._planning.request.instruction.length)

    async def run(self, stream: ClientStream) -> wire.Planned:
        replica, bundle = self._replica, self._bundle
        async with replica.one_call(bundle, self._reservation, stream, self._waits):
            began = time.monotonic()
            bundle.metrics.episodes["plan"].inc()
            planned = await replica.unless_sick(bundle, self._plan)
            bundle.plan_pace.note(1, began)
        bundle.metrics.plan_seconds.observe(time.monotonic() - began)
        self._journal.planned(planned)
        return planned

    async def _plan(self) -> wire.Planned:
        job = Job(self._bundle.rankings, self._journal.client, 1, (self._planning, await self._explore()))
        planned: wire.Planned = (await self._replica.runner.run(job))[0]
        return planned

    async def _explore(self) -> list[Route]:
        request, owner = self._planning.request, (self._journal.client, "new")
        instruction = request.instruction
        first, _ = await self._replica.runner.run(
            Job(self._bundle.starts, owner, instruction.length, instruction)
        )
        exploration = self._planning.planner.explore(request, first)
        states, spaces = next(exploration)
        views = 0  # bytes. Every route keeps its candidates' views, for the speaker
        while True:
            outcomes = await self._step(states, spaces)
            views += sum(space.seen.features.nbytes for space in spaces)
            self._charge([*states, *(each.state for each in outcomes)], views)
            try:
                states, spaces = exploration.send(outcomes)
            except StopIteration as ended:
                routes: list[Route] = ended.value
                return routes
            except NotFiniteError as error:
                raise Refused("model_failure", str(error)) from None

    async def _step(self, states: list[EpisodeState], spaces: list[ActionSpace]) -> list[Outcome]:
        bundle, client = self._bundle, self._journal.client
        jobs = [
            Job(bundle.plan_steps[bundle.ensemble.size_class(space)], client, 1, Step(state, space))
            for state, space in zip(states, spaces, strict=True)
        ]
        outcomes = []
        # All of them end before any error leaves, so that none outlives the reservation.
        for answer in await asyncio.gather(*map(self._replica.runner.run, jobs), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            outcomes.append(answer[0])
        return outcomes

    def _charge(self, held: list[EpisodeState], views: int) -> None:
        """Histories and maps grow. It gives nothing back before its end, as a later round may need it."""
        reservation, footprints = self._reservation, list(map(self._bundle.ensemble.footprint, held))
        tensors = footprints[0].memory + sum(each.state for each in footprints)
        host, gpu = self._bundle.charge(tensors, views + sum(each.shared for each in footprints))
        self._replica.admission.resize(
            reservation, max(host, reservation.host_bytes), max(gpu, reservation.gpu_bytes)
        )
