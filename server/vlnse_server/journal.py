"""What is kept of one stream: its lines in the log, and its recording."""

import time

from vlnse.ensemble.spec import EnsembleSpec
from vlnse.protocol.pictures import has_pictures
from vlnse.protocol.refusals import Refused
from vlnse.recordings.format import Kind, Opening
from vlnse.recordings.writer import Transcript
from vlnse_client import navigator_pb2 as wire
from vlnse_server.logs import log
from vlnse_server.replica import Replica

_OUTCOMES = {
    wire.STOP_REASON_UNSPECIFIED: "unfinished",
    wire.STOP_REASON_CHOSEN: "stopped",
    wire.STOP_REASON_NO_CANDIDATES: "no_candidates",
    wire.STOP_REASON_MOVE_LIMIT: "move_limit",
}


class Journal:
    def __init__(self, replica: Replica, peer: str) -> None:
        self._replica, self._peer, self._opened_at = replica, peer, time.monotonic()
        self.episode_id: str | None = None  # these three are set as they become known
        self.client: str | None = None
        self.model: str | None = None
        self._bundle: str | None = None  # once the episode has started
        self._transcript: Transcript | None = None
        self._start = b""
        self._resent: int | None = None
        self._steps = self._answers = self._refused = 0
        self._start_seconds = self._step_seconds = self._slowest_seconds = 0.0
        self._stop_reason = wire.STOP_REASON_UNSPECIFIED

    @property
    def is_replay(self) -> bool:
        return self._resent is not None

    def asked_to_start(self, start: wire.Start) -> None:
        """After its checks. It may wait in line, so nothing is kept whose size they do not bound."""
        if start.HasField("replay"):
            self._resent, start.replay.features_identity = start.replay.steps, ""  # Started has it
        if self._replica.recorder:
            start.DiscardUnknownFields()
            self._start = wire.Request(start=start).SerializeToString()

    def started(self, started: wire.Started, spec: EnsembleSpec) -> None:
        self._bundle, self._start_seconds = started.bundle, time.monotonic() - self._opened_at
        if recorder := self._replica.recorder:
            members = [member.name for member in spec.members]
            self._transcript = recorder.open(
                Opening(
                    id=started.episode_id,
                    peer=self._peer,
                    members=members,
                    vote=spec.vote,
                    resent=self._resent,
                )
            )
            self._transcript.add(Kind.REQUEST, self._start)

    def asked(self, request: wire.Request, data: bytes) -> None:
        """`data` is the request as it came. Pictures' features are kept in any case, in the Decision."""
        transcript = self._transcript
        if transcript and (transcript.keeps_pictures or not has_pictures(request.step.observation)):
            transcript.add(Kind.REQUEST, data)

    def answered(self, reply: wire.Reply) -> bytes:
        """Returns it serialised."""
        data = reply.SerializeToString()
        if self._transcript:
            self._transcript.add(Kind.REPLY, data)
        return data

    def decided(self, decision: wire.Decision, seconds: float) -> None:
        self._steps, self._stop_reason = decision.number, decision.stop_reason
        self._answers += 1
        self._step_seconds += seconds
        self._slowest_seconds = max(self._slowest_seconds, seconds)

    def planned(self, planned: wire.Planned) -> None:
        best = planned.destinations[0]
        log(
            "plan",
            episode=self.episode_id,
            model=self.model,
            bundle=planned.bundle,
            building=planned.building,
            chance=round(best.chance, 3) if best.HasField("chance") else None,
            seconds=round(time.monotonic() - self._opened_at, 3),
            client=self.client,
            peer=self._peer,
        )

    def understood(self, understanding: wire.Understanding) -> None:
        """Like the rest of the log, it has none of the person's words."""
        log(
            "understand",
            episode=self.episode_id,
            model=self.model,
            bundle=understanding.bundle,
            kind=understanding.kind,
            sure=understanding.sure,
            waypoints=[each.goals[-1].waypoint for each in understanding.errands],
            seconds=round(time.monotonic() - self._opened_at, 3),
            client=self.client,
            peer=self._peer,
        )

    def refused(self, refusal: Refused, step: int | None = None) -> None:
        self._refused += 1
        self._replica.note(
            refusal, episode=self.episode_id, step=step, model=self.model, client=self.client, peer=self._peer
        )

    def ended(self, refusal: Refused | None) -> None:
        """`refusal` is why the server ended the stream, if it did."""
        if refusal:
            self.refused(refusal)
        if self._bundle is None:
            return
        outcome = refusal.cause if refusal else _OUTCOMES[self._stop_reason]
        if self._transcript:
            self._transcript.add(Kind.ENDING, outcome.encode())
        log(
            "episode",
            episode=self.episode_id,
            model=self.model,
            bundle=self._bundle,
            outcome=outcome,
            steps=self._steps,
            resent=self._resent,
            refused=self._refused,
            seconds=round(time.monotonic() - self._opened_at, 3),
            start_ms=round(1000 * self._start_seconds, 1),
            mean_step_ms=round(1000 * self._step_seconds / max(self._answers, 1), 1),
            slowest_step_ms=round(1000 * self._slowest_seconds, 1),
            client=self.client,
            peer=self._peer,
        )
