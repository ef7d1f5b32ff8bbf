from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from vlnse.base.errors import InputError
from vlnse.base.terminal import print_json
from vlnse.cli.options import (
    AsJson,
    Data,
    Device,
    DropLogits,
    Features,
    FeaturesName,
    Language,
    Objects,
    SplitName,
)


def command(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="RUN_OR_MEMBER...", help="Runs, folders of checkpoints, members, or ensemble files."
        ),
    ],
    data: Data,
    features: Features,
    split_name: SplitName,
    out: Annotated[Path, Option(help="The ensemble file to write.")] = Path("best.json"),
    beam: Annotated[int, Option(min=1, help="How many ensembles of each size to build on.")] = 3,
    size: Annotated[int, Option(min=1, help="The most members in an ensemble.")] = 4,
    min_size: Annotated[int, Option(min=1, help="The fewest members to choose.")] = 1,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Try every ensemble up to --size.")] = False,
    metric: Annotated[
        Literal["sr", "spl", "rgs", "rgspl"], Option(help="What to maximise. rgs and rgspl are REVERIE's.")
    ] = "sr",
    rule: Annotated[
        Literal["steady", "paper"],
        Option(
            help="steady takes each run's averaged weights, unless the search beats them by more than the "
            "noise. paper takes the snapshots with the highest --metric."
        ),
    ] = "steady",
    vote: Annotated[Literal["sum", "mean-probability"], Option(help="How members' scores combine.")] = "sum",
    holdout: Annotated[
        bool,
        Option(
            "--holdout",
            help="Choose on half of the buildings, or of one building's routes; report on the rest.",
        ),
    ] = False,
    report_on: Annotated[
        str | None, Option(help="Choose on all of --split, and report on this split.")
    ] = None,
    memory: Annotated[float, Option(min=1, max=1e6, help="The memory budget of each process, in GB.")] = 8.0,
    device: Device = "auto",
    drop_logits: DropLogits = False,
    objects: Objects = None,
    features_name: FeaturesName = None,
    language: Language = None,
    as_json: AsJson = False,
) -> None:
    """Find the best policy for its cost. Run it again to resume; use torchrun to share it out."""
    from vlnse.world.splits import halves, load_split

    if holdout and report_on:
        raise InputError("Give --holdout or --report-on, not both: each names the episodes to report on.")
    split = load_split(data, split_name, language, objects=objects)
    other = load_split(data, report_on, language, objects=objects) if report_on else None
    if holdout:
        split, other = halves(split)

    from vlnse.base.distributed import process_group
    from vlnse.search import summary
    from vlnse.search.run import search
    from vlnse.search.strategy import Settings

    settings = Settings(
        beam=beam, size=size, min_size=min_size, exhaustive=exhaustive, metric=metric, vote=vote, rule=rule
    )
    with process_group() as group:
        findings = search(
            sources,
            split,
            features,
            out,
            settings,
            group,
            holdout=other,
            memory=memory,
            device=device,
            features_name=features_name,
            drop_logits=drop_logits,
            objects=objects,
        )
    if group.is_main and as_json:
        print_json(summary.as_json(findings, out))
    elif group.is_main:
        print(summary.as_text(findings, out))
