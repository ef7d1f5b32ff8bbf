"""Where annotation files lie in a data folder, and the names that --split knows them by."""

from pathlib import Path

from vlnse.base.errors import InputError

_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def annotation_files(data: Path) -> dict[str, Path]:
    """By split name. HAMT and DUET keep theirs in annotations/."""
    files: dict[str, Path] = {}
    for folder in (data, data / "annotations"):
        for suffix in _SUFFIXES:
            for file in sorted(folder.glob(f"[!.]*{suffix}")):
                files.setdefault(_name(file), file)
    return files


def find_split(data: Path, split: str) -> tuple[str, Path]:
    """The name and file of a split that is given by either."""
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. --data takes the folder that holds connectivity/.")
    files = annotation_files(data)
    name = split.removeprefix("R2R_")
    if file := files.get(name) or files.get(f"{name}_enc"):
        return name, file
    for file in (Path(split).expanduser(), data / split):
        if file.is_file():
            return _name(file), file
    remedy = (
        f"`vlnse data r4r --data {data}` builds R4R."
        if split.startswith("R4R_")
        else "`vlnse data fetch` downloads R2R."
    )
    known = f"It has {', '.join(files)}" if files else "It has no annotation files"
    raise InputError(f"{split!r} is neither a file nor a split in {data}. {known}. {remedy}")


def places_file(site: Path) -> Path:
    """A folder that has it is a site: one building, whose graph `vlnse site map` made."""
    return site / "places.yaml"


def _name(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem.removeprefix("R2R_")
