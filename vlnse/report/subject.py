"""The ensemble that a report is about, with what is known of the search that chose it."""

from dataclasses import dataclass
from pathlib import Path

from vlnse.base.files import sha256
from vlnse.base.terminal import note
from vlnse.members.ensemble_file import EnsembleFile, read_ensemble_file
from vlnse.members.loading import load_members, shared_features
from vlnse.members.member import Member
from vlnse.search.results import Provenance, Table, provenance_of, read_table
from vlnse.world.feature_identity import FeatureIdentity


@dataclass(frozen=True)
class Subject:
    name: str
    file: EnsembleFile
    members_and_single: list[Member]  # the search's best single contender comes last, unless it is a member
    single: int | None  # its place in that list
    provenance: Provenance | None
    table: Table | None

    @property
    def members(self) -> list[Member]:
        return self.members_and_single[: len(self.file.members)]

    @property
    def features(self) -> FeatureIdentity:
        return shared_features([(member.name, member.features) for member in self.members_and_single])


def load_subject(path: Path) -> Subject:
    file = read_ensemble_file(path)
    entries, single, table = list(file.members), None, None
    if found := provenance_of(file, path):
        entry, digests = found.single.resolved(path.parent), [each.sha256 for each in entries]
        if entry.sha256 in digests:
            single = digests.index(entry.sha256)
        elif Path(entry.path).is_file() and sha256(Path(entry.path)) == entry.sha256:
            single = len(entries)
            entries.append(entry)
        else:
            note(f"The best single contender, {entry.path}, is gone or changed. Using the best member.")
        table_file = path.parent / found.table
        table = read_table(table_file) if table_file.is_file() else None
        if table is None or table.key != found.table_key:
            table = None
            note(f"{table_file} is gone, or is another search's, so the report leaves out the search.")
    return Subject(path.name, file, load_members(entries), single, found, table)
