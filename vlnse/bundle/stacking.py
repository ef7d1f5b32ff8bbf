"""Members under torch, in the quickest form for their device."""

from collections.abc import Sequence

import torch

from vlnse.base.errors import InputError
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import TOLERANCE, record, step_errors
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.vote import Vote
from vlnse.members.member import Member
from vlnse.runtimes.choice import torch_ensemble

# On a CPU, members are quicker side by side, a core each.
STACKING_DEVICES = {"cuda"}


def device_ensemble(
    members: Sequence[Member],
    vote: Vote,
    device: torch.device,
    calibration: Calibration | None = None,
    half: bool = False,
) -> Ensemble:
    if device.type not in STACKING_DEVICES:
        return torch_ensemble(members, vote, device, calibration=calibration)
    stacked = torch_ensemble(members, vote, device, calibration=calibration, stacked=True, half=half)
    check_stacked(stacked, torch_ensemble(members, vote, device), half)
    return stacked


def check_stacked(stacked: Ensemble, plain: Ensemble, half: bool = False) -> None:
    """Nothing is computed on a device where stacking or recording goes wrong."""
    scripts = varied_scripts(plain.spec)
    error = step_errors(stacked, scripts, record(plain, scripts), states_too=not half).max()
    if error > TOLERANCE and (not half or error == float("inf")):
        raise InputError(
            f"On {stacked.provider} in {'fp16' if half else 'fp32'}, the members miss plain torch's scores "
            f"by {error:.2g}. Export a bundle instead, or use --device cpu."
        )
