"""One plan, from a client's request to its answer. The server and `vlnse.load` both go through this."""

from vlnse.base.errors import some_of
from vlnse.planning.planner import DESTINATIONS, Request
from vlnse.planning.ranking import Ends
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.requests import check_angles, read_start
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.world.observation import nearest_view
from vlnse.world.simulator import Pose
from vlnse_client import navigator_pb2 as wire


class Planning:
    """A checked request. It keeps nothing of the message, which may be large."""

    def __init__(self, asked: wire.PlanRequest, loaded: LoadedEnsemble, limits: Limits) -> None:
        """Raises Refused."""
        buildings, name = loaded.buildings, asked.building
        if not buildings:
            raise Refused(
                "bundle_mismatch",
                "This ensemble holds no building to plan in. Export it with `vlnse-export --plan`, or give "
                "vlnse.load a data folder and its features.",
            )
        if not name and len(buildings) > 1:
            raise invalid(f"There are several buildings. Name one, with building=: {some_of(buildings)}.")
        if (building := buildings.get(name or next(iter(buildings)))) is None:
            raise Refused(
                "bundle_mismatch", f"There is no building {name[:64]!r}, only {some_of(buildings)}."
            )
        graph = building.graph
        if asked.viewpoint not in graph.index:
            raise invalid(
                f"{graph.scan} has no viewpoint {asked.viewpoint[:64]!r}. "
                f"It has {some_of(graph.viewpoints, 3)}."
            )
        check_angles(asked.heading, 0.0, None)
        start = wire.Start(
            instruction=asked.instruction,
            truncate=asked.truncate,
            bundle=asked.bundle,
            allow_unfamiliar=asked.allow_unfamiliar,
        )
        pose = Pose(graph.index[asked.viewpoint], int(nearest_view(asked.heading, 0.0)))
        self.request = Request(read_start(start, loaded, limits), building, pose)
        self.planner, self._count = loaded.planner, asked.destinations or DESTINATIONS
        self._bundle = loaded.id

    def answer(self, ends: Ends) -> wire.Planned:
        instruction, found = (
            self.request.instruction,
            self.planner.destinations(self.request, ends, self._count),
        )
        return wire.Planned(
            destinations=[wire.Destination(**each._asdict()) for each in found],
            bundle=self._bundle,
            building=self.request.building.graph.scan,
            truncated=instruction.truncated,
            unknown_words=instruction.unknown_words,
            unfamiliar=instruction.unfamiliar or "",
        )
