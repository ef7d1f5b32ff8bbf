import sys
from pathlib import Path
from textwrap import indent
from typing import Annotated

from typer import Argument, Exit, Option, confirm

from vlnse.base.errors import InputError
from vlnse.base.terminal import new_app, note, print_json
from vlnse.cli.options import AsJson, Data, Objects

command = new_app("Download, check and build annotations and navigation graphs.")

Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that other commands take as --data.")]


@command.command()
def fetch(
    data: Folder = Path("data"),
    accept_terms: Annotated[
        bool, Option("--accept-terms", help="Accept the Matterport3D Terms of Use without being asked.")
    ] = False,
    mirror: Annotated[
        str | None, Option(help="A server that stands in for raw.githubusercontent.com, with its paths.")
    ] = None,
) -> None:
    """Download the graphs, R2R, FGR2R and EnvDrop's vocabulary. Run it again to resume."""
    from vlnse.data import catalogue
    from vlnse.data.fetch import fetch

    note(catalogue.TERMS)
    if not accept_terms and not (sys.stdin.isatty() and confirm("Do you accept them?", err=True)):
        raise InputError("Nothing was downloaded. If you accept the terms, add --accept-terms.")
    files = catalogue.public_files()
    count = fetch(data, files, mirror or catalogue.HOST)
    print(f"Downloaded {count} files. All {len(files)} in {data} match their checksums.")
    print(f"View features are a separate download: see {catalogue.FEATURES_PAGE}")


@command.command()
def check(
    data: Folder = Path("data"),
    features: Annotated[Path | None, Option(help="Also check that these features cover each split.")] = None,
    objects: Objects = None,
    as_json: AsJson = False,
) -> None:
    """Say what a data folder holds and lacks, and where each file belongs and comes from."""
    from vlnse.data.catalogue import public_files
    from vlnse.data.check import check_folder

    findings = check_folder(data, public_files(), features, objects)
    usable = all(finding.status != "broken" for finding in findings)
    if as_json:
        print_json({"ok": usable, "findings": [finding._asdict() for finding in findings]})
    else:
        for status, subject, detail in findings:
            print(f"{status:<8} {subject}\n{indent(detail, ' ' * 11)}")
    if not usable:
        raise Exit(1)


@command.command()
def r4r(
    data: Data,
    splits: Annotated[
        list[str] | None,
        Option("--split", help="A split to build from; repeatable. Default: train, val_seen and val_unseen."),
    ] = None,
    out: Annotated[Path | None, Option(help="Folder for R4R_<split>.json. Default: --data.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace R4R files with other content.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build R4R by joining pairs of R2R paths."""
    from vlnse.data.r4r import build_r4r

    built = build_r4r(data, splits or [], out or data, overwrite)
    if as_json:
        print_json({name: result._asdict() for name, result in built.items()})
        return
    for name, (file, paths, instructions) in built.items():
        print(f"{paths:,} paths and {instructions:,} instructions: --split {file if out else name}")
