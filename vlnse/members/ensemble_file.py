"""The ensemble file: which members, and what their own files do not say."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, ValidationError

from vlnse.base.errors import InputError
from vlnse.base.files import Record, check_version, key_of, parse, read_json, sha256, write_json
from vlnse.base.terminal import note
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.vote import Vote
from vlnse.planning.ranking import PlanCalibration

VERSION = 4  # docs/ensembles.md says what each version added
SETTINGS = {"arch", "subout", "no_lang_ca", "max_tokens", "max_moves"}  # of an entry, that set up its model


class FileEntry(Record):
    path: str
    sha256: str | None = None  # of the file as it was when it was chosen
    vocab: str | None = None

    def digest(self) -> str:
        """The recorded checksum, or else that of the file as it is now."""
        return self.sha256 or sha256(Path(self.path))

    def resolved(self, folder: Path) -> Self:
        """With paths relative to `folder` made absolute. A `vocab` that is no path is a hub name."""
        update = {"path": str((folder / Path(self.path).expanduser()).absolute())}
        if self.vocab and (
            (vocab := folder / Path(self.vocab).expanduser()).exists() or vocab.suffix in (".txt", ".json")
        ):
            update["vocab"] = str(vocab.absolute())
        return self.model_copy(update=update)

    def relative_to(self, folder: Path) -> Self:
        """The inverse of `resolved`."""
        paths = {"path": self.path, "vocab": self.vocab}
        return self.model_copy(
            update={
                field: os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())
                for field, path in paths.items()
                if path and Path(path).is_absolute()
            }
        )


class MemberEntry(FileEntry):
    arch: str | None = None
    subout: Literal["max", "tanh"] | None = None
    no_lang_ca: bool | None = None
    max_tokens: PositiveInt | None = None
    max_moves: PositiveInt | None = None
    features: str | None = None
    pretraining: bool | None = None  # true lets it be a file that was never fine-tuned


def _entry(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Choice(Record):
    """The buildings behind a list of members, kept under "choice" in an ensemble file's provenance."""

    digests: list[str | None]  # of the members' files; with the vote, they tell whether the list was edited
    vote: Vote
    buildings: list[str] | None  # of this choice and of all earlier ones that led to it; None is unknown


class StoredCalibration(Record):
    members: str  # `EnsembleFile.key` when it was fitted
    weights: Calibration
    fitted_on: str  # a split's name, or a folder of recordings
    quality: dict[str, JsonValue]


class StoredPlanCalibration(StoredCalibration):
    weights: PlanCalibration  # type: ignore[assignment]
    speaker: str | None = None  # the checksum of its file


class EnsembleFile(Record):
    """In memory, its members' paths are absolute."""

    version: int = VERSION
    members: list[Annotated[MemberEntry, BeforeValidator(_entry)]] = Field(min_length=1)
    vote: Vote = "sum"
    features: str | None = None  # for every member that does not declare its own
    metrics: dict[str, JsonValue] = {}
    provenance: dict[str, JsonValue] = {}
    calibration: StoredCalibration | None = None
    speaker: Annotated[FileEntry, BeforeValidator(_entry)] | None = None  # it helps to rank a plan's routes
    plan_calibration: StoredPlanCalibration | None = None
    waypoints: Annotated[FileEntry, BeforeValidator(_entry)] | None = None  # ETPNav's waypoint predictor

    def key(self) -> str:
        """Of all that decides the ensemble's walks, and not of where its files are."""
        settings = [entry.model_dump(include=SETTINGS, exclude_none=True) for entry in self.members]
        predictor = [self.waypoints.digest()] if self.waypoints else []
        return key_of([entry.digest() for entry in self.members], settings, self.vote, *predictor)

    def valid_calibration(self) -> Calibration | None:
        if self.calibration and self.calibration.members != self.key():
            note("The members have changed since `vlnse calibrate`, so there is no confidence. Run it again.")
            return None
        return self.calibration.weights if self.calibration else None

    @property
    def false_arrivals(self) -> list[float]:
        """As the calibration measured them. Release 0.2 did not."""
        measured = self.calibration.quality.get("false_arrivals", []) if self.calibration else []
        return parse(list[float], measured, "The calibration's false_arrivals")

    def recording_choice(self, buildings: list[str] | None) -> "EnsembleFile":
        choice = Choice(digests=[entry.sha256 for entry in self.members], vote=self.vote, buildings=buildings)
        return self.model_copy(update={"provenance": self.provenance | {"choice": choice.model_dump()}})

    @property
    def choice(self) -> Choice | None:
        """None if somebody wrote or edited the list by hand, on who knows what evidence."""
        recorded: Any = self.provenance
        try:
            if "choice" in recorded:
                choice = Choice.model_validate(recorded["choice"])
            else:  # version 0.1 recorded only the search
                search = recorded["search"]
                choice = Choice(
                    digests=search["digests"],
                    vote=search["settings"]["vote"],
                    buildings=search["selection"]["buildings"],
                )
        except (KeyError, TypeError, ValidationError):
            return None
        listed = [entry.sha256 for entry in self.members]
        return choice if (choice.digests, choice.vote) == (listed, self.vote) else None

    @property
    def chosen_on(self) -> list[str] | None:
        """The buildings on which these members were picked, or None if that is not known."""
        return choice.buildings if (choice := self.choice) else None


def check_unchanged(entry: FileEntry) -> None:
    if entry.sha256 and sha256(Path(entry.path)) != entry.sha256:
        raise InputError(
            f"{entry.path} has changed since the ensemble was chosen; training may have overwritten it. "
            "Restore the file, or search again."
        )


def is_ensemble_file(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def read_ensemble_file(path: Path) -> EnsembleFile:
    value = read_json(path)
    check_version(value, VERSION, path)
    file = parse(EnsembleFile, value, path)
    members = [
        entry.resolved(path.parent).model_copy(update={"features": entry.features or file.features})
        for entry in file.members
    ]
    speaker = file.speaker and file.speaker.resolved(path.parent)
    waypoints = file.waypoints and file.waypoints.resolved(path.parent)
    return file.model_copy(update={"members": members, "speaker": speaker, "waypoints": waypoints})


def write_ensemble_file(path: Path, file: EnsembleFile) -> None:
    members = [entry.relative_to(path.parent) for entry in file.members]
    speaker = file.speaker and file.speaker.relative_to(path.parent)
    waypoints = file.waypoints and file.waypoints.relative_to(path.parent)
    stored = file.model_copy(update={"members": members, "speaker": speaker, "waypoints": waypoints})
    write_json(path, stored.model_dump(exclude_none=True))


def write_chosen(path: Path, file: EnsembleFile) -> None:
    """Write the result of a choice. The file there passes on its speaker, and any fit of the same members."""
    earlier = None
    with suppress(InputError, OSError):
        earlier = read_ensemble_file(path)
    if earlier is None:
        return write_ensemble_file(path, file)
    kept: dict[str, Any] = {"speaker": file.speaker or earlier.speaker}
    # Their order changes no walk, but it is part of the key.
    identity = partial(MemberEntry.model_dump_json, include={"sha256", *SETTINGS})
    places = {identity(entry): place for place, entry in enumerate(earlier.members)}
    in_order = sorted(file.members, key=lambda entry: places.get(identity(entry), 0))
    for field, command in (
        ("calibration", "vlnse calibrate"),
        ("plan_calibration", "vlnse calibrate --plan"),
    ):
        if (fit := getattr(earlier, field)) is None:
            continue
        if file.model_copy(update={"members": in_order}).key() == fit.members:
            kept[field] = fit.model_copy(update={"members": file.key()})
        else:
            note(f"The calibration in {path} was of other members, so it is gone. Run `{command}` again.")
    write_ensemble_file(path, file.model_copy(update=kept))


def store_calibration(path: Path, calibration: StoredCalibration) -> None:
    """All else in the file stays as its owner wrote it."""
    if read_ensemble_file(path).key() != calibration.members:
        raise InputError(f"{path} or its members changed during the calibration. Run it again.")
    field = "plan_calibration" if isinstance(calibration, StoredPlanCalibration) else "calibration"
    write_json(path.resolve(), read_json(path) | {"version": VERSION, field: calibration.model_dump()})
