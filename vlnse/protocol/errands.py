"""One Understand call, from its request to its answer. The server and `vlnse.load` both go through this."""

import math

from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.requests import check_instruction
from vlnse.protocol.sources import Loaded
from vlnse.understanding.answers import Spot
from vlnse.world.observation import MAX_HEADING
from vlnse_client import navigator_pb2 as wire

_FARTHEST = 1e9  # metres


class Question:
    """A checked request. It keeps nothing of the message, which may be large."""

    def __init__(self, asked: wire.UnderstandRequest, loaded: Loaded, limits: Limits) -> None:
        """Raises Refused."""
        if (site := loaded.site) is None:
            raise Refused(
                "bundle_mismatch", "This bundle holds no site. `vlnse site build` makes one that does."
            )
        if asked.site and asked.site != site.checksum:
            raise Refused(
                "bundle_mismatch",
                "The bundle was built for other waypoints or names than the robot has. Run "
                "`vlnse site build`, reload the server, and give the robot the same connectivity/ folder.",
            )
        check_instruction(asked, loaded, limits)
        if not math.hypot(asked.x, asked.y) < _FARTHEST or not abs(asked.yaw) <= MAX_HEADING:
            raise invalid(
                f"The pose is x {asked.x:g}, y {asked.y:g}, yaw {asked.yaw:g}. Give metres and radians."
            )
        self._interpreter, self._bundle = site.interpreter, loaded.id
        self._text, self._start = asked.instruction, Spot(asked.x, asked.y, asked.yaw)

    def answer(self) -> wire.Understanding:
        kind, sure, errands, why = self._interpreter.understand(self._text, self._start)
        answer = wire.Understanding(kind=kind, sure=sure, why=why, bundle=self._bundle)
        for label, goals, chance, photo in errands:
            legs = [wire.Goal(**each._asdict()) for each in goals]
            answer.errands.add(label=label, goals=legs, chance=chance, photo=photo)
        return answer
