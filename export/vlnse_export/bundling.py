"""Write a bundle, and keep it only if it computes what torch does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from vlnse import __version__
from vlnse.base.errors import InputError
from vlnse.base.files import atomic
from vlnse.base.precisions import Precision
from vlnse.base.terminal import note, progress
from vlnse.bundle.agreement import MIN_AGREEMENT
from vlnse.bundle.encoder import OnnxEncoder
from vlnse.bundle.manifest import TOKENIZER, Manifest, check_bundle_output, member_folder, write_manifest
from vlnse.bundle.planning import write_planning
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.ensemble.vote import Vote
from vlnse.members.ensemble_file import FileEntry, read_ensemble_file
from vlnse.members.frozen import Senses, load_senses
from vlnse.members.loading import ensemble_spec, joint_history, load_members
from vlnse.members.member import Member
from vlnse.pictures.folders import Viewpoint
from vlnse.pictures.spec import recorded_encoder
from vlnse.planning.ranking import PlanCalibration
from vlnse.planning.routes import Building
from vlnse.runtimes.choice import torch_ensemble
from vlnse.speaker.planning import speaker_of, valid_plan_calibration
from vlnse.speaker.speaker import Speaker
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_export.depth import export_depth
from vlnse_export.graphs import export_graphs
from vlnse_export.speaker import export_speaker
from vlnse_export.trial import SplitTrial, Trial
from vlnse_export.verification import verify


@dataclass(frozen=True)
class Options:
    precision: Precision = "fp32"
    min_agreement: float = MIN_AGREEMENT
    trial: Trial | None = None  # the episodes on which agreement is measured; by default, made-up ones
    encoder: str | bool = True  # where the picture encoder is now, or whether to include the recorded one
    photos: Sequence[Viewpoint] = ()  # real pictures, on which an int8 encoder is checked
    # For a bundle that can plan: its buildings, once the members are known.
    buildings: Callable[[EnsembleSpec], Mapping[str, Building]] | None = None


class Planning(NamedTuple):
    buildings: Sequence[Building]
    speaker: Speaker | None = None
    calibration: PlanCalibration | None = None


def export_ensemble(ensemble_file: Path, out: Path, options: Options | None = None) -> Manifest:
    file = read_ensemble_file(ensemble_file)
    check_bundle_output(out)
    members = load_members(file.members)
    edited = "search" in file.provenance and not file.choice  # so its figures are another ensemble's
    provenance: dict[str, JsonValue] = {
        "ensemble_file": ensemble_file.name,
        "metrics": {} if edited else file.metrics,
        "search": {} if edited else file.provenance,
        "history": joint_history(file, members).model_dump(include={"trained_on", "selected_on"}),
        "members": [
            {
                "name": member.name,
                "sha256": entry.digest(),
                "config": member.policy.config.model_dump(),
                "assumed": list(member.assumptions),
                "history": member.history.model_dump(),
            }
            for entry, member in zip(file.members, members, strict=True)
        ],
    }
    if calibration := file.valid_calibration():
        provenance["false_arrivals"] = [*file.false_arrivals]
    planning = None
    if options and options.buildings:
        spec = ensemble_spec(members, file.vote)
        planning = Planning(
            [*options.buildings(spec).values()], speaker_of(file, spec.features), valid_plan_calibration(file)
        )
    return export_members(members, file.vote, out, provenance, options, calibration, planning, file.waypoints)


def export_members(
    members: Sequence[Member],
    vote: Vote,
    out: Path,
    provenance: dict[str, JsonValue],
    options: Options | None = None,
    calibration: Calibration | None = None,
    planning: Planning | None = None,
    waypoints: FileEntry | None = None,
) -> Manifest:
    options = options or Options()
    reference = torch_ensemble(members, vote, calibration=calibration)
    features, encoder = reference.spec.features, options.encoder
    if options.trial:
        options.trial.check(reference)
    if (senses := load_senses(members, waypoints)) and encoder is not True:
        raise InputError("ETPNav's encoders are in its members' files. Omit --encoder and --no-encoder.")
    source = encoder if isinstance(encoder, str) else None
    pictures = bool(source or (encoder and recorded_encoder(features.encoder, "The members' encoder")))
    in_fp32: list[JsonValue] = []
    with atomic(out) as draft:
        with progress("Exporting", pictures + len(members)) as advance:
            if pictures:
                draft.mkdir()
                provenance = provenance | _add_encoder(draft, features, source, options, senses)
                provenance |= {"depth_error": export_depth(senses.depth, draft)} if senses else {}
                advance(1)
            for index, member in enumerate(members):
                folder = member_folder(draft, index)
                folder.mkdir(parents=True)
                in_fp32.append(export_graphs(member, folder, options.precision))
                (folder / TOKENIZER).write_text(member.tokenizer.definition, encoding="utf-8")
                advance(1)
        if planning:
            write_planning(draft, planning.buildings, planning.calibration)
            if planning.speaker:
                provenance = provenance | {"speaker_error": export_speaker(planning.speaker, draft)}
        provenance = provenance | {
            **verify(draft, reference, options.precision, options.min_agreement, options.trial),
            **({"shares_in_fp32": in_fp32} if options.precision == "int8" else {}),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"vlnse": __version__, "torch": version("torch"), "onnx": version("onnx")},
        }
        return write_manifest(draft, reference.spec, provenance, options.precision)


def _add_encoder(
    draft: Path, features: FeatureIdentity, source: str | None, options: Options, senses: Senses | None
) -> dict[str, JsonValue]:
    """Returns what the manifest should say."""
    from vlnse_export import encoder as exports  # transformers is slow to import

    encoder = senses.colour if senses else exports.find_encoder(features, source)
    if options.precision == "int8":
        if (cosine := exports.export_int8_encoder(encoder, draft, options.photos)) >= exports.LEAST_COSINE:
            if isinstance(options.trial, SplitTrial):
                options.trial.see_anew(OnnxEncoder(draft, encoder.spec, "cpu"), options.photos)
            return {"encoder_cosine": cosine}
        note(f"{exports.too_rough(encoder, cosine)} So it stays in fp32.")
    return {"encoder_error": exports.export_encoder(encoder, draft)}
