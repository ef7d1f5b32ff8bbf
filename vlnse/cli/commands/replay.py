from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlnse.base.errors import InputError
from vlnse.base.terminal import print_json
from vlnse.cli.options import AsJson, Device, RecordedModel

LISTED = 20


def command(
    recordings: Annotated[
        list[Path], Argument(help="Folders from vlnse-server --record, or one that has them inside.")
    ],
    bundle: Annotated[Path, Option(help="The bundle to try.")],
    model: RecordedModel = None,
    min_agreement: Annotated[
        float, Option(min=0, max=1, help="Fail if a smaller share of the decisions stays the same.")
    ] = 0,
    allow_damage: Annotated[
        bool,
        Option("--allow-damage", help="Let --min-agreement judge what is left of damaged recordings."),
    ] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Run recorded episodes through a bundle, and show which decisions change."""
    from vlnse.protocol.sources import BundleSource
    from vlnse.recordings.changes import find_changes
    from vlnse.recordings.episodes import Recordings

    recorded = Recordings(recordings).of_model(model, bundle)
    found = find_changes(BundleSource(bundle, device).load().with_members, recorded)
    if as_json:
        print_json(found.model_dump() | {"damage": recorded.damage, "left_out": recorded.headless})
    else:
        print(
            f"Bundle {found.bundle} changes {found.changed_steps:,} of {found.steps:,} decisions, in "
            f"{found.changed_episodes:,} of {found.episodes:,} episodes. Agreement is {found.agreement:.2%}."
        )
        if recorded.damage:
            print("The recordings are damaged, so this covers only what is left of them.")
        lines = [f"{each.episode}, step {each.step}: refused. {each.message}" for each in found.refused]
        for each in found.changes:
            margin = "" if each.margin is None else f" (its margin was {each.margin:.2f})"
            lines.append(f"{each.episode}, step {each.step}: {each.recorded}{margin} becomes {each.replayed}")
        for line in lines[:LISTED]:
            print(f"  {line}")
        if len(lines) > LISTED:
            print(f"  and {len(lines) - LISTED:,} more, which --json lists.")
    if found.agreement < min_agreement:
        raise InputError(f"Agreement is {found.agreement:.4f}, and --min-agreement is {min_agreement:g}.")
    if min_agreement and recorded.damage and not allow_damage:
        raise InputError(
            "--min-agreement cannot be checked on the decisions that the damaged recordings have lost. "
            "Give --allow-damage to judge by the rest."
        )
