"""From what the engine gives to what a client gets."""

import math

from vlnse.ensemble.action_space import GhostActionSpace
from vlnse.ensemble.engine import Outcome
from vlnse.ensemble.instruction import Instruction
from vlnse.ensemble.topological_map import MAX_NODES
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Loaded, LoadedEnsemble
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import fill_part

_STOP_REASONS = {
    None: wire.STOP_REASON_UNSPECIFIED,
    "chosen": wire.STOP_REASON_CHOSEN,
    "no_candidates": wire.STOP_REASON_NO_CANDIDATES,
    "move_limit": wire.STOP_REASON_MOVE_LIMIT,
}


def started(
    start: wire.Start, instruction: Instruction, loaded: LoadedEnsemble, limits: Limits
) -> wire.Started:
    return wire.Started(
        bundle=loaded.id,
        truncated=instruction.truncated,
        max_moves=start.max_moves or loaded.spec.max_moves,
        max_steps=limits.max_steps,
        features_identity=loaded.features_identity,
        words=instruction.words if start.attention else [],
        unknown_words=instruction.unknown_words,
        unfamiliar=instruction.unfamiliar or "",
        features_only=loaded.encoder is None,
        episode_id=start.episode_id,
        needs_depths=loaded.needs_depths,
    )


def fill_decision(message: wire.Decision, outcome: Outcome, episode: wire.Started) -> None:
    # Plain lists, because on a handful of numbers they are several times quicker than numpy.
    scores: list[float] = outcome.scores.tolist()
    members: list[list[float]] = outcome.member_scores.tolist()
    if not math.isfinite(sum(scores) + sum(map(sum, members))) or not outcome.finite_outputs:
        raise Refused(
            "model_failure",
            "The model's scores or outputs for this observation are not finite (NaN or infinity). Check the "
            "scale of its features.",
        )
    decision, top = outcome.decide(episode.max_moves), sorted(scores, reverse=True)
    message.number, message.bundle = outcome.state.steps, episode.bundle
    message.choice, message.stop_reason = decision.choice, _STOP_REASONS[decision.stop_reason]
    if not decision.stop:
        message.candidate = decision.path[-1]
    elif decision.object is not None:
        message.object = decision.object
    message.options.extend(decision.options)
    message.path.extend(decision.path)
    if isinstance(space := outcome.state.space, GhostActionSpace):
        for names, positions in (
            (decision.path, message.route),
            (decision.options, message.option_positions),
        ):
            for x, y, z in map(space.map.position_of, names):
                positions.add(x=x, y=y, z=z)
    message.scores.extend(scores)
    message.probabilities.extend(outcome.probabilities.tolist())
    best, agreeing = scores.index(top[0]), 0
    for own in members:
        message.member_scores.extend(own)
        agreeing += own[best] == max(own)
    message.agreement = agreeing / len(members)
    message.margin = top[0] - top[1] if decision.options else math.inf
    if decision.confidence is not None:
        message.confidence = decision.confidence
    for name, output in outcome.outputs.items():
        fill_part(message.outputs[name], *output)
    if episode.words:
        message.attention.extend(outcome.attention().tolist())


def description(loaded: Loaded, limits: Limits) -> wire.Description:
    described = wire.Description(
        bundle=loaded.id,
        provider=loaded.provider,
        precision=loaded.precision,
        site=loaded.site.checksum if loaded.site else "",
        limits=wire.Limits(max_instruction_chars=limits.max_instruction_chars),
    )
    if isinstance(loaded, LoadedEnsemble):
        described.MergeFrom(_of_members(loaded, limits))
    return described


def _of_members(loaded: LoadedEnsemble, limits: Limits) -> wire.Description:
    spec = loaded.spec
    return wire.Description(
        members=[wire.Member(name=member.name, arch=member.arch) for member in spec.members],
        vote=spec.vote,
        feature_width=spec.features.width,
        features_name=spec.features.name or "",
        features_identity=loaded.features_identity,
        needs_panorama=spec.needs_panorama,
        needs_viewpoint=spec.needs_viewpoint,
        keeps_map=spec.keeps_map,
        needs_depths=loaded.needs_depths,
        parts={name: wire.PartSpec(**part.model_dump()) for name, part in spec.parts.items()},
        outputs={name: wire.OutputSpec(**output.model_dump()) for name, output in spec.outputs.items()},
        calibrated=spec.calibration is not None,
        false_arrivals=[percent / 100 for percent in loaded.false_arrivals],
        buildings=loaded.buildings,
        max_moves=spec.max_moves,
        max_tokens=spec.max_tokens,
        encoder=loaded.encoder.spec.name if loaded.encoder else "",
        limits=wire.Limits(
            max_candidates=limits.max_candidates,
            max_steps=limits.max_steps,
            max_map_nodes=MAX_NODES,
            max_picture_pixels=limits.max_picture_pixels,
        ),
    )
