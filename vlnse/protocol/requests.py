"""From what a client sent to what the engine takes. Nothing gets past here unchecked."""

import math
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.errors import InputError
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.instruction import Instruction
from vlnse.ensemble.parts import PartSpec
from vlnse.protocol.framing import check_field_count
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.sources import Loaded, LoadedEnsemble
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.objects import GEOMETRY, MAX_OBJECTS, OBJECTS, geometry_fault
from vlnse.world.observation import (
    MAX_ELEVATION,
    MAX_HEADING,
    RING,
    RING_FEATURES,
    VIEW_ANGLE,
    VIEWS,
    Observation,
    Part,
    nearest_view,
)
from vlnse_client import navigator_pb2 as wire

FLOAT32 = np.dtype("<f4")
HARMLESS_BYTES = 64 * 1024  # whatever a message this small holds, it is parsed in a millisecond or two
MAX_REACH = 100  # metres to a candidate, along any axis. R2R's longest edge is far shorter
MAX_WAYPOINT_REACH = 10  # metres. ETPNav's own are at most 3 m away
MAX_TILT = 0.1  # radians
MAX_AXES = 32  # of a part. A longer shape is not quoted in its refusal


def read_request(data: bytes, limits: Limits) -> wire.Request:
    try:
        if len(data) > HARMLESS_BYTES:
            check_field_count(data, limits.max_candidates)
        return wire.Request.FromString(data)
    except (DecodeError, ValueError):
        raise invalid("The message is not a vlnse.v1.Request.") from None


def check_instruction(asked: wire.Start | wire.UnderstandRequest, loaded: Loaded, limits: Limits) -> None:
    if asked.bundle and asked.bundle != loaded.id:
        raise Refused(
            "bundle_mismatch",
            f"The episode is pinned to bundle {asked.bundle[:64]!r}, and the server has {loaded.id!r}.",
        )
    if (length := len(asked.instruction)) > limits.max_instruction_chars:
        raise invalid(
            f"The instruction is too long: it has {length} characters, and the limit is "
            f"{limits.max_instruction_chars}."
        )


def read_start(start: wire.Start, loaded: LoadedEnsemble, limits: Limits) -> Instruction:
    check_instruction(start, loaded, limits)
    if start.HasField("replay") and start.replay.features_identity != loaded.features_identity:
        _check_features(start.replay.features_identity, loaded)
    if start.max_moves > (cap := min(limits.max_steps, loaded.spec.move_cap or limits.max_steps)):
        raise invalid(f"max_moves is {start.max_moves}, and the limit is {cap}.")
    try:
        instruction = loaded.ensemble.tokenize(start.instruction, start.truncate)
    except InputError as error:
        raise invalid(str(error)) from None
    if instruction.unfamiliar and not start.allow_unfamiliar:
        raise Refused(
            "invalid_input", instruction.unfamiliar, "The members know too few of the instruction's words."
        )
    return instruction


def advance(space: ActionSpace, seen: Observation) -> ActionSpace:
    try:
        return space.after(seen)
    except InputError as error:
        raise invalid(str(error)) from None


def read_observation(seen: wire.Observation, loaded: LoadedEnsemble, limits: Limits) -> Observation:
    if loaded.needs_depths:
        return _read_encoded_ring(seen, loaded, limits)
    candidates, pose = seen.candidates, (seen.heading, seen.elevation)
    _check_step(seen, limits)
    width = loaded.spec.features.width
    panorama = _read_panorama(seen.panorama, loaded)
    ids: list[str] = []
    angles: list[float] = []
    rows = []
    for candidate in candidates[:]:  # a slice is quicker than the iterator
        name, heading, elevation = candidate.id, candidate.heading, candidate.elevation
        row = candidate.features
        if not 0 < len(name) <= limits.max_id_chars:
            raise _bad_id(name, limits)
        if name in ids:
            raise invalid(f"The candidate id {name!r} is repeated. Ids must be unique within a step.")
        check_angles(heading, elevation, name)
        if not row and panorama is not None:
            row = panorama[nearest_view(seen.heading + heading, elevation)].tobytes()
        if len(row) != 4 * width:
            raise invalid(
                f"Candidate {name!r} has features of width {len(row) / 4:.10g}, and the bundle needs "
                f"{width} float32 values."
            )
        ids.append(name)
        angles += (heading, elevation)
        rows.append(row)
    features = np.ndarray((len(rows), width), FLOAT32, b"".join(rows))
    if not _is_plainly_sound(features, loaded):
        if not (finite := np.isfinite(features).all(1)).all():
            name = ids[finite.argmin()]
            raise invalid(f"The features of candidate {name!r} are not finite: they hold NaN or infinity.")
        _check_scale(features, loaded)
    both = np.array(angles)
    viewpoint, positions = _read_places(seen, loaded, limits) if loaded.needs_viewpoint else (None, None)
    parts = {}
    for name, spec in loaded.parts.items():
        try:
            if name == OBJECTS and loaded.spec.features.objects:
                parts[name] = _read_objects(seen, spec, loaded.spec.features.objects, limits)
            else:
                parts[name] = _read_part(seen, name, spec, limits)
        except InputError as error:
            raise invalid(str(error)) from None
    return Observation(*pose, ids, features, both[::2], both[1::2], panorama, viewpoint, positions, parts)


def _check_step(seen: wire.Observation, limits: Limits) -> None:
    if len(seen.candidates) > limits.max_candidates:
        raise invalid(
            f"There are {len(seen.candidates)} candidates, and the limit is {limits.max_candidates}."
        )
    check_angles(seen.heading, seen.elevation, None)


def _bad_id(name: str, limits: Limits) -> Refused:
    return invalid(f"A candidate's id must have 1 to {limits.max_id_chars} characters, not {len(name)}.")


def read_waypoints(seen: wire.Observation, limits: Limits) -> Observation:
    """All but the views, for members that walk on no graph."""
    _check_step(seen, limits)
    if abs(seen.elevation) > MAX_TILT:
        raise invalid(f"The agent's elevation is {seen.elevation:g}. These members' views must be level.")
    if len(seen.attempted) > limits.max_id_chars:
        raise invalid("attempted is too long to be one of the options.")
    for each in seen.candidates:
        if not 0 < len(each.id) <= limits.max_id_chars:
            raise _bad_id(each.id, limits)
        check_angles(each.heading, each.elevation, each.id)
    positions = _read_positions(seen)
    for each, (x, y, z) in zip(seen.candidates, (positions[1:] - positions[0]).tolist(), strict=True):
        if (reach := math.hypot(x, y, z)) > MAX_WAYPOINT_REACH:
            raise invalid(f"Waypoint {each.id!r} is {reach:g} away, and the limit is {MAX_WAYPOINT_REACH} m.")
        turn = math.remainder(math.atan2(x, y) - seen.heading, math.tau)
        if math.hypot(x, y) > 0.1 and abs(math.remainder(turn - each.heading, math.tau)) > VIEW_ANGLE / 2:
            raise invalid(
                f"Waypoint {each.id!r} has heading {each.heading:.2f}, but its position lies at {turn:.2f}. "
                "Its heading is from the agent's, clockwise, and positions are in the map's frame, with z up."
            )
    ids = [each.id for each in seen.candidates]
    headings = np.array([each.heading for each in seen.candidates])
    blank = np.zeros((len(ids), 0), np.float32)
    return Observation(
        seen.heading, 0.0, ids, blank, headings, 0 * headings, None, None, positions, {}, seen.attempted
    )


def _read_encoded_ring(seen: wire.Observation, loaded: LoadedEnsemble, limits: Limits) -> Observation:
    if RING_FEATURES not in seen.parts:
        raise invalid(
            f"The members of this bundle find their own way, so an observation needs a ring of {RING} "
            "pictures, their depths, and the agent's position."
        )
    try:
        ring = _read_part(seen, RING_FEATURES, loaded.parts[RING_FEATURES], limits)
    except InputError as error:
        raise invalid(str(error)) from None
    _check_scale(ring.values, loaded)
    return replace(read_waypoints(seen, limits), parts={RING_FEATURES: ring})


def _read_objects(seen: wire.Observation, spec: PartSpec, features: FeatureIdentity, limits: Limits) -> Part:
    if OBJECTS not in seen.parts:
        raise InputError(
            "The members of this bundle name an object, so each observation must list the objects in view. "
            "Give an empty list where there are none."
        )
    if len(shape := seen.parts[OBJECTS].shape) == 2:
        if shape[0] > MAX_OBJECTS:
            raise InputError(f"There are {shape[0]} objects, and the limit is {MAX_OBJECTS}.")
        if (width := shape[1] - GEOMETRY) != features.width:
            raise InputError(
                f"The objects have features of width {width}, and the bundle needs {features.width}."
            )
    rows, ids = objects = _read_part(seen, OBJECTS, spec, limits)
    if fault := geometry_fault(rows):
        raise InputError(f"Object {ids[fault[0]]!r} {fault[1]}.")
    if reason := features.scale_fault(rows[:, :-GEOMETRY]):
        raise InputError(f"The objects' features are not on the members' scale: {reason}.")
    return objects


def _read_part(seen: wire.Observation, name: str, spec: PartSpec, limits: Limits) -> Part:
    if name not in seen.parts:
        raise spec.missing(name)
    part = seen.parts[name]
    if len(part.shape) > MAX_AXES:
        raise InputError(f"The part {name!r} has {len(part.shape)} axes, and the members need {spec}.")
    shape, data, ids = tuple(part.shape), part.values, part.ids[:]
    if spec.max_rows and shape == (0,):  # an empty list does not show its rows' shape
        shape += spec.shape
    if not all(0 < len(each) <= limits.max_id_chars for each in ids):
        raise InputError(f"Each id in the part {name!r} must have 1 to {limits.max_id_chars} characters.")
    spec.check(name, shape, ids)
    if len(data) != 4 * math.prod(shape):
        raise InputError(
            f"The part {name!r} has {len(data)} bytes, and float32 values of shape {shape} take "
            f"{4 * math.prod(shape)}."
        )
    values = np.ndarray(shape, FLOAT32, data)
    if not np.isfinite(values).all():
        raise InputError(f"The part {name!r} is not finite: it holds NaN or infinity.")
    return Part(values, ids)


def _read_places(
    seen: wire.Observation, loaded: LoadedEnsemble, limits: Limits
) -> tuple[str, Doubles | None]:
    """The viewpoint, and the positions of the agent and its candidates."""
    if not 0 < len(seen.viewpoint) <= limits.max_id_chars:
        raise invalid(
            "A member of this bundle remembers where the agent has been, so it needs the observation's "
            f"viewpoint: an id of 1 to {limits.max_id_chars} characters for the place where it is. "
            "After a move, give the id of the candidate at which it arrived."
        )
    if loaded.spec.keeps_map or (
        seen.HasField("position") and all(each.HasField("position") for each in seen.candidates)
    ):
        return seen.viewpoint, _read_positions(seen)
    return seen.viewpoint, None


def _read_positions(seen: wire.Observation) -> Doubles:
    placed: list[wire.Observation | wire.Candidate] = [seen, *seen.candidates]
    if lacking := [each for each in placed if not each.HasField("position")]:
        owner = (
            f"candidate {lacking[0].id!r}" if isinstance(lacking[0], wire.Candidate) else "the observation"
        )
        raise invalid(
            f"The members of this bundle keep a map, so {owner} needs a position: (x, y, z) in metres."
        )
    positions = np.array([(each.position.x, each.position.y, each.position.z) for each in placed])
    if not np.isfinite(positions).all():
        raise invalid("A position is not finite: it holds NaN or infinity.")
    if (reach := np.abs(positions - positions[0]).max()) > MAX_REACH:
        raise invalid(
            f"A candidate's position is {reach:g} from the agent's, and the limit is {MAX_REACH} m. Give all "
            "positions in metres, in the map's frame."
        )
    return positions


def _read_panorama(data: bytes, loaded: LoadedEnsemble) -> Floats | None:
    width = loaded.spec.features.width
    if not data:
        if loaded.needs_panorama:
            picture = ", or a panorama_picture" if loaded.encoder else ""
            raise invalid(
                f"A member of this bundle needs the panorama, of shape ({VIEWS}, {width}){picture}."
            )
        return None
    if len(data) != 4 * VIEWS * width:
        raise invalid(f"The panorama has width {len(data) / 4 / VIEWS:.10g}, and the bundle needs {width}.")
    panorama = np.ndarray((VIEWS, width), FLOAT32, data)
    if not _is_plainly_sound(panorama, loaded):
        if not np.isfinite(panorama).all():
            raise invalid("The panorama is not finite: it holds NaN or infinity.")
        _check_scale(panorama, loaded)
    return panorama


def _is_plainly_sound(views: Floats, loaded: LoadedEnsemble) -> bool:
    """One quick pass that clears usual steps: all the views together are no larger than one may be."""
    return bool(np.vdot(views, views) <= loaded.sound_sum_of_squares)  # NaN is not


def _check_scale(views: Floats, loaded: LoadedEnsemble) -> None:
    if fault := loaded.spec.features.scale_fault(views):
        raise invalid(f"The features are not on the members' scale: {fault}. Check how they are computed.")


def check_angles(heading: float, elevation: float, candidate: str | None) -> None:
    if abs(heading) <= MAX_HEADING and abs(elevation) <= MAX_ELEVATION:
        return
    owner = "the agent" if candidate is None else f"candidate {candidate!r}"
    name, value, limit = (
        ("elevation", elevation, "pi/2") if abs(heading) <= MAX_HEADING else ("heading", heading, "4 pi")
    )
    if not math.isfinite(value):
        raise invalid(f"The {name} of {owner} is {value}. It must be finite, not NaN or infinity.")
    raise invalid(f"The {name} of {owner} is {value:g}, past {limit}: is it in degrees? Send radians.")


def _check_features(identity: str, loaded: LoadedEnsemble) -> None:
    try:
        conflict = FeatureIdentity.model_validate_json(identity).conflict(loaded.spec.features)
    except ValueError:
        raise invalid("Replay.features_identity must be the one from the episode's first Started.") from None
    if conflict:
        raise Refused(
            "bundle_mismatch",
            f"The episode's features are not those that bundle {loaded.id} reads: {conflict[:200]}.",
        )
