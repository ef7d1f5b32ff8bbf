"""From what a client sent to what the engine takes. Nothing gets past here unchecked."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.ensemble.engine import Instruction
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.observation import VIEWS, Observation
from vlnse_client import navigator_pb2 as wire
from vlnse_server.bundles import Served
from vlnse_server.limits import Limits
from vlnse_server.refusals import Refused, invalid

FLOAT32 = np.dtype("<f4")
ROUNDING = 1e-6  # pi / 2 as a float32 is a little more than pi / 2
MAX_HEADING, MAX_ELEVATION = 4 * math.pi + ROUNDING, math.pi / 2 + ROUNDING


def read_request(data: bytes) -> wire.Request:
    try:
        return wire.Request.FromString(data)
    except DecodeError:
        raise invalid("The message is not a vlnse.v1.Request.") from None


def read_start(start: wire.Start, served: Served, limits: Limits) -> Instruction:
    if start.bundle and start.bundle != served.id:
        raise Refused(
            "bundle_mismatch",
            f"The episode is pinned to bundle {start.bundle[:64]!r}, and the server has {served.id!r}.",
        )
    if start.HasField("replay") and start.replay.features_identity != served.features_identity:
        _check_features(start.replay.features_identity, served)
    if start.max_moves > limits.max_steps:
        raise invalid(f"max_moves is {start.max_moves}, and the limit is {limits.max_steps}.")
    text = start.instruction
    if len(text) > limits.max_instruction_chars:
        raise invalid(
            f"The instruction is too long: it has {len(text)} characters, and the limit is "
            f"{limits.max_instruction_chars}."
        )
    try:
        return served.ensemble.tokenize(text, start.truncate)
    except InputError as error:
        raise invalid(str(error)) from None


def read_observation(seen: wire.Observation, served: Served, limits: Limits) -> tuple[Observation, list[str]]:
    """The observation, and its candidates' ids."""
    candidates, pose = seen.candidates, (seen.heading, seen.elevation)
    if len(candidates) > limits.max_candidates:
        raise invalid(f"There are {len(candidates)} candidates, and the limit is {limits.max_candidates}.")
    _check_angles(*pose, None)
    width = served.spec.features.width
    ids: list[str] = []
    angles: list[float] = []
    rows = []
    for candidate in candidates[:]:  # a slice is quicker than the iterator
        name, heading, elevation = candidate.id, candidate.heading, candidate.elevation
        row = candidate.features
        if not 0 < len(name) <= limits.max_id_chars:
            raise invalid(
                f"A candidate's id must have 1 to {limits.max_id_chars} characters, not {len(name)}."
            )
        if name in ids:
            raise invalid(f"The candidate id {name!r} is repeated. Ids must be unique within a step.")
        _check_angles(heading, elevation, name)
        if len(row) != 4 * width:
            raise invalid(
                f"Candidate {name!r} has features of width {len(row) / 4:.10g}, and the bundle needs "
                f"{width} float32 values."
            )
        ids.append(name)
        angles += (heading, elevation)
        rows.append(row)
    features = np.ndarray((len(rows), width), FLOAT32, b"".join(rows))
    if not _is_finite(features):
        name = ids[np.isfinite(features).all(1).argmin()]
        raise invalid(f"The features of candidate {name!r} are not finite: they hold NaN or infinity.")
    both = np.array(angles)
    return Observation(*pose, features, both[::2], both[1::2], _read_panorama(seen.panorama, served)), ids


def _read_panorama(data: bytes, served: Served) -> Floats | None:
    width = served.spec.features.width
    if not data:
        if served.needs_panorama:
            picture = ", or a panorama_picture" if served.encoder else ""
            raise invalid(
                f"A member of this bundle needs the panorama, of shape ({VIEWS}, {width}){picture}."
            )
        return None
    if len(data) != 4 * VIEWS * width:
        raise invalid(f"The panorama has width {len(data) / 4 / VIEWS:.10g}, and the bundle needs {width}.")
    panorama = np.ndarray((VIEWS, width), FLOAT32, data)
    if not _is_finite(panorama):
        raise invalid("The panorama is not finite: it holds NaN or infinity.")
    return panorama


def _is_finite(values: Floats) -> bool:
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)  # twice as quick as all()


def _check_angles(heading: float, elevation: float, candidate: str | None) -> None:
    if abs(heading) <= MAX_HEADING and abs(elevation) <= MAX_ELEVATION:
        return
    owner = "the agent" if candidate is None else f"candidate {candidate!r}"
    name, value, limit = (
        ("elevation", elevation, "pi/2") if abs(heading) <= MAX_HEADING else ("heading", heading, "4 pi")
    )
    if not math.isfinite(value):
        raise invalid(f"The {name} of {owner} is {value}. It must be finite, not NaN or infinity.")
    raise invalid(f"The {name} of {owner} is {value:g}, past {limit}: is it in degrees? Send radians.")


def _check_features(identity: str, served: Served) -> None:
    try:
        conflict = FeatureIdentity.model_validate_json(identity).conflict(served.spec.features)
    except ValueError:
        raise invalid("Replay.features_identity must be the one from the episode's first Started.") from None
    if conflict:
        raise Refused(
            "bundle_mismatch",
            f"The episode's features are not those that bundle {served.id} reads: {conflict[:200]}.",
        )
