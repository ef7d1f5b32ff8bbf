"""From what a user names (runs, folders, ensemble files, members) to the contenders of a search."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import LFS_POINTER, first_bytes, refuse_placeholder, sha256
from vlnse.base.machine import usable_cores
from vlnse.base.terminal import note
from vlnse.members.ensemble_file import MemberEntry, is_ensemble_file, read_ensemble_file
from vlnse.members.member import union
from vlnse.members.snapshot import is_safetensors, snapshots_of


def find_contenders(sources: Sequence[Path]) -> list[MemberEntry]:
    """Each has its `sha256`. One that repeats another's content and settings is left out."""
    entries = [entry for source in sources for entry in _entries(source)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        digests = list(pool.map(sha256, [Path(entry.path) for entry in entries]))
    distinct: dict[str, MemberEntry] = {}
    for entry, digest in zip(entries, digests, strict=True):
        refuse_placeholder(Path(entry.path))
        if entry.sha256 not in (None, digest):
            raise InputError(
                f"{entry.path} has changed since its ensemble file was written. Restore it, or remove its "
                '"sha256" to search with it as it is now.'
            )
        entry = entry.model_copy(update={"sha256": digest})
        first = distinct.setdefault(entry.model_dump_json(exclude={"path"}), entry)
        if first.path != entry.path:
            note(f"Left out {entry.path}, which is a copy of {first.path}.")
    return list(distinct.values())


def earlier_choices(sources: Sequence[Path]) -> list[str] | None:
    """The buildings on which the ensemble files among `sources` were chosen, or None if that is not known.

    A plain list of paths only names contenders, as the command line does. Checksums or a provenance show that
    its members come from some choice, even where editing has lost which.
    """
    files = [read_ensemble_file(source) for source in sources if is_ensemble_file(source)]
    return union([file.chosen_on for file in files if file.provenance or any(m.sha256 for m in file.members)])


def _entries(source: Path) -> list[MemberEntry]:
    if source.is_dir():
        return [MemberEntry(path=str(path.absolute())) for path in _members_in(source)]
    if is_ensemble_file(source):
        return read_ensemble_file(source).members
    return [MemberEntry(path=str(source.absolute()))]


def _members_in(folder: Path) -> list[Path]:
    if (folder / "run.json").is_file():
        if snapshots := snapshots_of(folder):
            return snapshots
        raise InputError(f"The run {folder} has no snapshots yet. Let its first period end.")
    if (folder / "state_dict").is_dir():  # where the authors' trainers keep a run's checkpoints
        folder /= "state_dict"
    files = sorted((path for path in folder.glob("[!.]*") if path.is_file()), key=_by_number)
    members = [path for path in files if _holds_weights(path)]
    if not members:
        raise InputError(f"{folder} holds no snapshots or checkpoints. Name a run's folder, or member files.")
    if others := [path.name for path in files if path not in members]:
        note(f"{folder}: left out {some_of(others)}: not snapshots or checkpoints.")
    return members


def _by_number(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _holds_weights(path: Path) -> bool:
    """The authors' checkpoints have no suffix. torch saves a zip file, and once saved a bare pickle."""
    # A Git LFS pointer counts, so that it is refused by name and not left out.
    return first_bytes(path).startswith((b"PK", b"\x80\x02", LFS_POINTER)) or is_safetensors(path)
