from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.machine import reuse_freed_memory
from vlnse.cli.options import (
    Assignments,
    Data,
    Device,
    DropLogits,
    Features,
    FeaturesName,
    Iterations,
    Language,
    Objects,
    RunFolder,
    Seed,
)


def command(
    data: Data,
    features_file: Features,
    out: RunFolder,
    arch: Annotated[
        str | None,
        Option(help="prevalent, oscar, past-action, envdrop, hamt or duet.  [default: that of --init]"),
    ] = None,
    preset: Annotated[str | None, Option(help="paper, small, quick or tiny.")] = None,
    config_file: Annotated[
        Path | None, Option("--config", help="Settings over the preset's: TOML or JSON.")
    ] = None,
    assignments: Assignments = None,
    train_split: Annotated[str | None, Option(help="A name or a file.  [default: train]")] = None,
    val_split: Annotated[
        str | None,
        Option(help="Chooses the snapshots; val_unseen:a is a fixed half.  [default: the preset's]"),
    ] = None,
    augmented: Annotated[
        str | None, Option(help="A split whose batches alternate with the real ones, such as a site's file.")
    ] = None,
    init: Annotated[
        str | None,
        Option(help="Start from a member, an ensemble's average, pretraining weights, or a BERT by name."),
    ] = None,
    sub_instructions: Annotated[
        str | None, Option(help="For past-action's attention loss: an FGR2R file, clauses or none.")
    ] = None,
    snapshots: Annotated[str | None, Option(help="best, cyclic or restart.  [default: best]")] = None,
    iterations: Iterations = None,
    seed: Seed = None,
    language: Language = None,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    objects: Objects = None,
    device: Device = "auto",
) -> None:
    """Train a policy, keeping one snapshot from each period. Runs data-parallel under torchrun."""
    from vlnse.base.distributed import process_group
    from vlnse.training.config import chosen_settings, resolve_config
    from vlnse.training.setup import architecture_to_continue, set_up
    from vlnse.training.trainer import train

    chosen = chosen_settings(
        config_file,
        assignments,
        arch=arch,
        preset=preset,
        train_split=train_split,
        val_split=val_split,
        augmented=augmented,
        init=init,
        sub_instructions=sub_instructions,
        snapshots=snapshots,
        iterations=iterations,
        seed=seed,
        language=language,
    )
    if "arch" not in chosen and isinstance(chosen.get("init"), str):
        chosen["arch"] = architecture_to_continue(chosen["init"])
    config = resolve_config(chosen)
    reuse_freed_memory(2000)  # an iteration frees all its activations at once
    with process_group() as group:
        chosen_device = group.device(device)
        setup = set_up(
            config, data, features_file, features_name=features_name, drop_logits=drop_logits, objects=objects
        )
        made = train(setup, out, chosen_device, group)
        if group.is_main:
            print(f"{out} holds {len(made)} snapshots. `vlnse search {out} ...` finds their best ensemble.")
