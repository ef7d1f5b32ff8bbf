"""The speaker and the fit with which an ensemble file plans."""

from pathlib import Path

import torch

from vlnse.base.files import sha256
from vlnse.base.terminal import note
from vlnse.ensemble.engine import Ensemble
from vlnse.members.ensemble_file import EnsembleFile, check_unchanged
from vlnse.members.loading import shared_features
from vlnse.planning.planner import Planner
from vlnse.planning.ranking import PlanCalibration
from vlnse.speaker.speaker import Speaker, load_speaker, speaker_file
from vlnse.world.feature_identity import FeatureIdentity


def torch_planner(file: EnsembleFile, ensemble: Ensemble, device: torch.device) -> Planner:
    speaker = speaker_of(file, ensemble.spec.features)
    if speaker:
        speaker.network.to(device)
    return Planner(ensemble, speaker.for_planning() if speaker else None, valid_plan_calibration(file))


def speaker_of(file: EnsembleFile, features: FeatureIdentity) -> Speaker | None:
    """`features` are the members'."""
    if (entry := file.speaker) is None:
        return None
    path = speaker_file(Path(entry.path))
    check_unchanged(entry.model_copy(update={"path": str(path)}))
    speaker = load_speaker(path, Path(entry.vocab) if entry.vocab else None)
    shared_features([("The speaker", speaker.features), ("the members", features)])
    return speaker


def speaker_digest(file: EnsembleFile) -> str | None:
    return sha256(speaker_file(Path(file.speaker.path))) if file.speaker else None


def valid_plan_calibration(file: EnsembleFile) -> PlanCalibration | None:
    if (stored := file.plan_calibration) is None:
        return None
    remedy = "changed since `vlnse calibrate --plan`, so plans have no chances. Run it again."
    if stored.members != file.key():
        note(f"The members have {remedy}")
        return None
    if stored.speaker == speaker_digest(file):
        return stored.weights
    if file.speaker:
        note(f"The speaker has {remedy}")
    return PlanCalibration(members=stored.weights.members)
