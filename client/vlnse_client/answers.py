"""What a server says. C is the number of candidates, O that of options, and M that of members."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import Part

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STOP_REASONS = {
    wire.STOP_REASON_CHOSEN: "chosen",
    wire.STOP_REASON_NO_CANDIDATES: "no_candidates",
    wire.STOP_REASON_MOVE_LIMIT: "move_limit",
}


@dataclass(eq=False)
class Decision:
    stop: bool
    stop_reason: str | None  # "chosen", "no_candidates" or "move_limit"
    candidate: str | None  # the chosen id; None on stop
    choice: int  # its index among the options; O on stop
    scores: NDArray[np.float32]  # (O + 1,), the vote: the options in order, then STOP
    member_scores: NDArray[np.float32]  # (M, O + 1)
    probabilities: NDArray[np.float32]  # (O + 1,)
    # The candidates' ids in order; or, where the members keep a map, those of all its unvisited places.
    options: list[str]
    path: list[str]  # the ids to drive through, ending at the choice; on stop, the way back, if any
    agreement: float  # the share of members whose own best is the vote's best
    margin: float  # the best score minus the second best; infinite with no options
    attention: list[tuple[str, float]] | None  # the instruction's words and their weights, if asked for
    bundle: str
    queue_seconds: float  # on the server, waiting for a batch
    compute_seconds: float  # on the server, running that batch
    total_seconds: float  # as the caller saw it, with the network and any replay
    batch_size: int
    features: NDArray[np.float32] | None = None  # (C, D), the candidates', if the step had pictures
    confidence: float | None = None  # that this episode will end in success; None unless calibrated
    episode_id: str = ""
    outputs: dict[str, Part] = field(default_factory=dict)  # by name, if the members add any
    object: str | None = None  # on stop, the id of the object that the members name; None if they name none
    # Without a graph: the positions of `path`, which are those to drive through, and of `options`.
    route: list[tuple[float, float, float]] = field(default_factory=list)
    option_positions: list[tuple[float, float, float]] = field(default_factory=list)

    @property
    def object_scores(self) -> dict[str, float]:
        """Summed over the members, for each of this step's objects."""
        scores = self.outputs.get("object_scores")
        return dict(zip(scores.ids, scores.values.tolist())) if scores else {}


@dataclass(frozen=True)
class Member:
    name: str
    arch: str


@dataclass(frozen=True)
class PartSpec:
    shape: tuple[int, ...]  # of the array, or of one row if it is a list of rows
    max_rows: int | None  # None unless it is a list of rows


@dataclass(frozen=True)
class OutputSpec:
    shape: tuple[int, ...]  # likewise
    rows_of: str | None  # the part for each of whose rows it has one
    combine: str  # "mean" or "sum", over the members that add it


@dataclass(frozen=True)
class Limits:
    max_episodes: int
    episode_memory_bytes: int
    max_queue: int
    max_queue_seconds: float
    max_candidates: int
    max_instruction_chars: int
    max_message_bytes: int
    max_steps: int
    idle_seconds: float
    max_picture_pixels: int
    max_map_nodes: int


@dataclass(frozen=True)
class Description:
    bundle: str
    members: list[Member]
    vote: str
    provider: str
    precision: str
    feature_width: int
    features_name: str | None
    features_identity: str  # JSON
    encoder: str | None  # None where the bundle takes no pictures
    needs_panorama: bool
    needs_viewpoint: bool
    keeps_map: bool  # the observation and its candidates then need positions too
    max_moves: int
    max_tokens: int
    limits: Limits
    workers: int = 1  # the server's processes
    calibrated: bool = False  # whether decisions have a confidence
    model: str = ""  # its name, if the client gave one or the server has a folder of bundles
    parts: dict[str, PartSpec] = field(default_factory=dict)  # that every observation must have
    outputs: dict[str, OutputSpec] = field(default_factory=dict)  # that every decision has
    buildings: list[str] = field(default_factory=list)  # in which it can plan
    # The nth is the share of calibration episodes that failed, yet ended with a confidence of n% or more.
    false_arrivals: list[float] = field(default_factory=list, repr=False)
    site: str = ""  # the `Site.checksum` of the site in which it understands instructions, if it has one
    needs_depths: bool = False  # whether the members find their own waypoints, from a ring and its depths

    @property
    def object_width(self) -> int | None:
        """Of each Object's features. None unless the members name an object."""
        objects = json.loads(self.features_identity or "{}").get("objects")
        return objects["width"] if objects else None

    def confidence_for(self, false_arrivals: float) -> float | None:
        """The lowest threshold on the last confidence that kept false arrivals within this share of the
        calibration's episodes. None if they were not measured."""
        shares = self.false_arrivals
        return (
            next((n / 100 for n, each in enumerate(shares) if each <= false_arrivals), 1.0)
            if shares
            else None
        )


def decode_decision(
    message: wire.Decision, started: wire.Started, episode_id: str, total_seconds: float
) -> Decision:
    reason = _STOP_REASONS.get(message.stop_reason)
    scores = np.array(message.scores[:], np.float32)
    return Decision(
        stop=reason is not None,
        stop_reason=reason,
        candidate=None if reason else message.candidate,
        choice=message.choice,
        scores=scores,
        member_scores=np.array(message.member_scores[:], np.float32).reshape(-1, len(scores)),
        probabilities=np.array(message.probabilities[:], np.float32),
        options=message.options[:],
        path=message.path[:],
        agreement=message.agreement,
        margin=message.margin,
        attention=list(zip(started.words, message.attention)) if message.attention else None,
        bundle=message.bundle,
        queue_seconds=message.queue_seconds,
        compute_seconds=message.compute_seconds,
        total_seconds=total_seconds,
        batch_size=message.batch_size,
        features=_features(message.encoded) if message.HasField("encoded") else None,
        confidence=message.confidence if message.HasField("confidence") else None,
        episode_id=episode_id,
        outputs=_outputs(message) if message.outputs else {},
        object=message.object or None,
        route=[(each.x, each.y, each.z) for each in message.route[:]],
        option_positions=[(each.x, each.y, each.z) for each in message.option_positions[:]],
    )


def _outputs(message: wire.Decision) -> dict[str, Part]:
    return {
        name: Part(np.frombuffer(each.values, "<f4").astype(np.float32).reshape(each.shape[:]), each.ids[:])
        for name, each in sorted(message.outputs.items())
    }


def _features(encoded: wire.Observation) -> NDArray[np.float32]:
    rows = [np.frombuffer(candidate.features, "<f4") for candidate in encoded.candidates]
    return np.array(rows, np.float32) if rows else np.zeros((0, 0), np.float32)


def decode_description(message: wire.Description) -> Description:
    values = _same_named(Description, message)
    values["members"] = [Member(member.name, member.arch) for member in message.members]
    values["features_name"] = message.features_name or None
    values["encoder"] = message.encoder or None
    values["workers"] = message.workers or 1  # vlnse.load has none
    values["parts"] = {
        name: PartSpec(tuple(each.shape), each.max_rows or None)
        for name, each in sorted(message.parts.items())
    }
    values["outputs"] = {
        name: OutputSpec(tuple(each.shape), each.rows_of or None, each.combine)
        for name, each in sorted(message.outputs.items())
    }
    values["buildings"], values["false_arrivals"] = message.buildings[:], message.false_arrivals[:]
    values["limits"] = Limits(**_same_named(Limits, message.limits))
    return Description(**values)


def _same_named(kind: Any, message: object) -> dict[str, Any]:
    return {each.name: getattr(message, each.name) for each in fields(kind)}
