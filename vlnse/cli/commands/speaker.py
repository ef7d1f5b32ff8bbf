from typing import Annotated

from typer import Option

from vlnse.cli.options import (
    Assignments,
    Data,
    Device,
    DropLogits,
    Features,
    FeaturesName,
    Iterations,
    Language,
    RunFolder,
    Seed,
)


def command(
    data: Data,
    features_file: Features,
    out: RunFolder,
    preset: Annotated[str, Option(help="paper, small or tiny.")],
    train_split: Annotated[str | None, Option(help="A name or a file.  [default: train]")] = None,
    val_split: Annotated[str | None, Option(help="Chooses the weights to keep.  [default: val_seen]")] = None,
    assignments: Assignments = None,
    iterations: Iterations = None,
    seed: Seed = None,
    language: Language = None,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    device: Device = "auto",
) -> None:
    """Train a speaker, which writes an instruction for a path. `vlnse augment` puts it to work."""
    from vlnse.base.devices import choose_device
    from vlnse.training.config import chosen_settings
    from vlnse.training.speaker_trainer import train_speaker
    from vlnse.world.features import open_features

    flags = {"train_split": train_split, "val_split": val_split, "iterations": iterations, "seed": seed}
    chosen = chosen_settings(None, assignments, language=language, **flags)
    features = open_features(features_file, name=features_name, drop_logits=drop_logits)
    file = train_speaker(preset, chosen, data, features, out, choose_device(device))
    print(f"Wrote {file}. `vlnse augment --speaker {out} ...` writes instructions for new paths.")
