from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.cli.options import Data, Device, DropLogits, Features, FeaturesName, Language


def command(
    speaker: Annotated[Path, Option(help="A run of `vlnse speaker`, or EnvDrop's speaker checkpoint.")],
    data: Data,
    features_file: Features,
    out: Annotated[Path, Option(help="The new split, for `vlnse train --augmented`.")],
    split: Annotated[str, Option(help="Whose buildings and lengths the new paths have.")] = "train",
    paths: Annotated[int | None, Option(min=1, help="How many to sample.  [default: all]")] = None,
    vocab: Annotated[Path | None, Option(help="For EnvDrop's checkpoint: its train_vocab.txt.")] = None,
    seed: Annotated[int, Option(min=0, help="For the paths, their headings and the words.")] = 0,
    temperature: Annotated[
        float, Option(min=0, max=2, help="Higher varies the words more. 0 always takes the likeliest.")
    ] = 0.7,
    language: Language = None,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    device: Device = "auto",
) -> None:
    """Sample new paths, and have a speaker write their instructions."""
    from vlnse.base.devices import choose_device
    from vlnse.speaker.augment import augment
    from vlnse.training.speaker_trainer import finished_speaker
    from vlnse.world.features import features_for
    from vlnse.world.splits import load_split

    loaded = finished_speaker(speaker, vocab)
    loaded.network.to(choose_device(device))
    real = load_split(data, split, language)
    features = features_for(loaded.features, features_file, real, name=features_name, drop_logits=drop_logits)
    count = augment(loaded, real, features, out, paths, seed, temperature)
    print(f"Wrote {count:,} paths with machine-written instructions. Train with --augmented {out}.")
