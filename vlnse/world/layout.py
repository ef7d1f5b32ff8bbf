"""Where annotation files lie in a data folder, and the names that --split knows them by."""

from pathlib import Path

from vlnse.base.errors import InputError

_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
REVERIE = "REVERIE_"  # how its files' names begin


def annotation_files(data: Path) -> dict[str, Path]:
    """By split name. HAMT and DUET keep theirs in annotations/, with REVERIE/ beside R2R/."""
    files: dict[str, Path] = {}
    beside = [data.resolve().parent / "REVERIE/annotations"] if data.resolve().name == "R2R" else []
    for folder in (data, data / "annotations", data / "REVERIE/annotations", *beside):
        for suffix in _SUFFIXES:
            for file in sorted(folder.glob(f"[!.]*{suffix}")):
                if file.name != "BBoxes.json":
                    files.setdefault(_name(file), file)
    return files


def find_split(data: Path, split: str, prefer_reverie: bool = False) -> tuple[str, Path]:
    """The name and file of a split that is given by either. R2R and REVERIE both have a val_unseen."""
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. --data takes the folder that holds connectivity/.")
    files = annotation_files(data)
    name = split.removeprefix("R2R_")
    plain, reverie = (files.get(each) or files.get(f"{each}_enc") for each in (name, REVERIE + name))
    if plain and reverie and prefer_reverie:
        return REVERIE + name, reverie
    if file := plain or reverie:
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


def graphs_home(data: Path) -> Path:
    """The folder that holds connectivity/. DUET's users keep REVERIE's in R2R/."""
    nearby = (data, data / "R2R", *(each / "R2R" for each in data.resolve().parents[:2]))
    return next((each for each in nearby if (each / "connectivity").is_dir()), data)


def places_file(site: Path) -> Path:
    """A folder that has it is a site: one building, whose graph `vlnse site map` made."""
    return site / "places.yaml"


def _name(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem.removeprefix("R2R_")
