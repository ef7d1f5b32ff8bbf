"""The ensemble file: which members, and what their own files do not say."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, ValidationError

from vlnse.base.errors import InputError
from vlnse.base.files import Record, check_version, key_of, parse, read_json, sha256, write_json
from vlnse.base.terminal import note
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.vote import Vote

VERSION = 3  # 2 added the calibration and a member's no_lang_ca, and 3 a member's pretraining
SETTINGS = {"arch", "subout", "no_lang_ca", "max_tokens", "max_moves"}  # of an entry, that set up its model


class MemberEntry(Record):
    path: str
    sha256: str | None = None  # of the file as it was when it was chosen
    vocab: str | None = None
    arch: str | None = None
    subout: Literal["max", "tanh"] | None = None
    no_lang_ca: bool | None = None
    max_tokens: PositiveInt | None = None
    max_moves: PositiveInt | None = None
    features: str | None = None
    pretraining: bool | None = None  # true lets it be a file that was never fine-tuned

    def digest(self) -> str:
        """The recorded checksum, or else that of the file as it is now."""
        return self.sha256 or sha256(Path(self.path))

    def resolved(self, folder: Path) -> "MemberEntry":
        """With paths relative to `folder` made absolute. A `vocab` that is no path is a hub name."""
        update = {"path": str((folder / Path(self.path).expanduser()).absolute())}
        if self.vocab and (
            (vocab := folder / Path(self.vocab).expanduser()).exists() or vocab.suffix in (".txt", ".json")
        ):
            update["vocab"] = str(vocab.absolute())
        return self.model_copy(update=update)

    def relative_to(self, folder: Path) -> "MemberEntry":
        """The inverse of `resolved`."""
        paths = {"path": self.path, "vocab": self.vocab}
        return self.model_copy(
            update={
                field: os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())
                for field, path in paths.items()
                if path and Path(path).is_absolute()
            }
        )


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


class EnsembleFile(Record):
    """In memory, its members' paths are absolute."""

    version: int = VERSION
    members: list[Annotated[MemberEntry, BeforeValidator(_entry)]] = Field(min_length=1)
    vote: Vote = "sum"
    features: str | None = None  # for every member that does not declare its own
    metrics: dict[str, JsonValue] = {}
    provenance: dict[str, JsonValue] = {}
    calibration: StoredCalibration | None = None

    def key(self) -> str:
        """Of all that decides the ensemble's walks, and not of where its files are."""
        settings = [entry.model_dump(include=SETTINGS, exclude_none=True) for entry in self.members]
        return key_of([entry.digest() for entry in self.members], settings, self.vote)

    def valid_calibration(self) -> Calibration | None:
        if self.calibration and self.calibration.members != self.key():
            note("The members have changed since `vlnse calibrate`, so there is no confidence. Run it again.")
            return None
        return self.calibration.weights if self.calibration else None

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
    return file.model_copy(update={"members": members})


def write_ensemble_file(path: Path, file: EnsembleFile) -> None:
    stored = file.model_copy(update={"members": [entry.relative_to(path.parent) for entry in file.members]})
    write_json(path, stored.model_dump(exclude_none=True))


def write_chosen(path: Path, file: EnsembleFile) -> None:
    """Write the result of a choice. If the file there has the same members, it passes on its calibration."""
    earlier = None
    with suppress(InputError, OSError):
        earlier = read_ensemble_file(path)
    if earlier and (calibration := earlier.calibration):
        # Their order changes no walk, but it is part of the key.
        identity = partial(MemberEntry.model_dump_json, include={"sha256", *SETTINGS})
        places = {identity(entry): place for place, entry in enumerate(earlier.members)}
        in_order = sorted(file.members, key=lambda entry: places.get(identity(entry), 0))
        if file.model_copy(update={"members": in_order}).key() == calibration.members:
            file = file.model_copy(
                update={"calibration": calibration.model_copy(update={"members": file.key()})}
            )
        else:
            note(
                f"The calibration in {path} was of other members, so it is gone. Run `vlnse calibrate` again."
            )
    write_ensemble_file(path, file)


def store_calibration(path: Path, calibration: StoredCalibration) -> None:
    """All else in the file stays as its owner wrote it."""
    if read_ensemble_file(path).key() != calibration.members:
        raise InputError(f"{path} or its members changed during the calibration. Run it again.")
    write_json(
        path.resolve(), read_json(path) | {"version": VERSION, "calibration": calibration.model_dump()}
    )
