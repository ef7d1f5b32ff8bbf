"""From what the engine gives to what a client gets."""

import math

from vlnse.ensemble.engine import Outcome
from vlnse_client import navigator_pb2 as wire
from vlnse_server.bundles import Served
from vlnse_server.limits import Limits
from vlnse_server.refusals import Refused


def fill_decision(decision: wire.Decision, outcome: Outcome, ids: list[str], past_limit: bool) -> None:
    # Plain lists, because on a handful of numbers they are several times quicker than numpy.
    scores: list[float] = outcome.scores.tolist()
    members: list[list[float]] = outcome.member_scores.tolist()
    if not math.isfinite(sum(scores) + sum(map(sum, members))):
        raise Refused(
            "model_failure",
            "The model's scores for this observation are not finite (NaN or infinity). Check the scale of "
            "its features.",
        )
    top = sorted(scores, reverse=True)
    best = scores.index(top[0])
    decision.scores.extend(scores)
    agreeing = 0
    for own in members:
        decision.member_scores.extend(own)
        agreeing += own[best] == max(own)
    decision.agreement = agreeing / len(members)
    decision.margin = top[0] - top[1] if ids else math.inf
    decision.choice = len(ids)
    if past_limit:
        decision.stop_reason = wire.STOP_REASON_MOVE_LIMIT
    elif not ids:
        decision.stop_reason = wire.STOP_REASON_NO_CANDIDATES
    elif best == len(ids):
        decision.stop_reason = wire.STOP_REASON_CHOSEN
    else:
        decision.choice, decision.candidate = best, ids[best]


def description(served: Served, limits: Limits, episode_budget: int) -> wire.Description:
    spec = served.spec
    return wire.Description(
        bundle=served.id,
        members=[wire.Member(name=member.name, arch=member.arch) for member in spec.members],
        vote=spec.vote,
        provider=served.ensemble.provider,
        precision=served.precision,
        feature_width=spec.features.width,
        features_name=spec.features.name or "",
        features_identity=served.features_identity,
        needs_panorama=spec.needs_panorama,
        max_moves=spec.max_moves,
        max_tokens=spec.max_tokens,
        encoder=served.encoder.spec.name if served.encoder else "",
        limits=wire.Limits(
            max_episodes=limits.max_episodes,
            episode_memory_bytes=max(episode_budget, 0),
            max_queue=limits.max_queue,
            max_queue_seconds=limits.max_queue_seconds,
            max_candidates=limits.max_candidates,
            max_instruction_chars=limits.max_instruction_chars,
            max_message_bytes=limits.max_message_bytes,
            max_steps=limits.max_steps,
            idle_seconds=limits.idle_seconds,
            max_picture_pixels=limits.max_picture_pixels,
        ),
    )
