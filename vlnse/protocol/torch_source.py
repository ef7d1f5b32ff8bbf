"""An ensemble file, run by torch. It is imported only for those, so that bundles need no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vlnse.base.devices import choose_device, torch_threads
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import key_of
from vlnse.base.precisions import Precision
from vlnse.bundle.agreement import agreement_on_scripts
from vlnse.bundle.scripts import typical_scripts
from vlnse.bundle.stacking import device_ensemble
from vlnse.ensemble.engine import Ensemble
from vlnse.members.ensemble_file import EnsembleFile, check_unchanged, read_ensemble_file
from vlnse.members.frozen import load_senses
from vlnse.members.loading import load_member, member_names
from vlnse.protocol.sources import Contents, LoadedEnsemble
from vlnse.runtimes import onednn
from vlnse.runtimes.choice import torch_ensemble


@dataclass(frozen=True)
class TorchSource:
    path: Path
    device: str
    precision: Precision
    min_agreement: float
    tell: Callable[..., None]  # hears of an event by name, with its fields as keywords

    def contents(self) -> Contents:
        return self._contents_of(self._pinned())

    def verify(self) -> None:
        for entry in read_ensemble_file(self.path).members:
            check_unchanged(entry)

    @torch_threads(None)
    def load(self) -> LoadedEnsemble:
        device, half = choose_device(self.device), self.precision == "fp16"
        if self.precision == "int8":
            raise InputError("int8 is for bundles. Make one with `vlnse-export --precision int8`.")
        if half and device.type == "cpu":
            raise InputError(
                "--precision fp16 needs a GPU. For a CPU, serve a `vlnse-export --precision int8`."
            )
        file = self._pinned()
        members = list(map(load_member, file.members, member_names(file.members)))
        for member in members:
            if member.assumptions:
                self.tell("assumed", member=member.name, settings=list(member.assumptions))
        if half and (whole := [each.name for each in members if not each.policy.stackable]):
            raise InputError(
                f"{some_of(whole)} cannot run in fp16 under torch. Use fp32, or export a bundle in fp16."
            )
        calibration = file.valid_calibration()
        ensemble = device_ensemble(members, file.vote, device, calibration, half)
        if half:
            self.check_agreement(ensemble, torch_ensemble(members, file.vote, device))
        false_arrivals = file.false_arrivals if calibration else []
        loaded = LoadedEnsemble(self._contents_of(file), self.precision, ensemble, None, false_arrivals)
        if senses := load_senses(members, file.waypoints):
            loaded.encoder, loaded.depth = (
                onednn.for_inference(senses.colour.to(device)),
                senses.depth.to(device),
            )
        return loaded

    def check_agreement(self, half: Ensemble, plain: Ensemble) -> None:
        agreement = agreement_on_scripts(half, plain, typical_scripts(plain.spec))
        agreement.require(self.min_agreement, "Serve it in fp32.")
        self.tell("agreement", **agreement.model_dump())

    def _pinned(self) -> EnsembleFile:
        """With every member's checksum, so that loading refuses one that is being replaced."""
        file = read_ensemble_file(self.path)
        members = [e.model_copy(update={"sha256": e.digest()}) for e in file.members]
        return file.model_copy(update={"members": members})

    def _contents_of(self, file: EnsembleFile) -> Contents:
        entries = [entry.model_dump(exclude={"path"}) for entry in file.members]
        nbytes = sum(Path(entry.path).stat().st_size for entry in file.members)
        calibration = [file.calibration.weights.model_dump()] if file.calibration else []
        predictor = [file.waypoints.digest()] if file.waypoints else []
        return Contents(key_of(entries, file.vote, self.precision, *calibration, *predictor)[:16], nbytes)
