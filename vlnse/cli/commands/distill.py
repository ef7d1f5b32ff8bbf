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
    ensemble: Annotated[Path, Option(help="The ensemble file to learn from, such as best.json.")],
    data: Data,
    features_file: Features,
    out: RunFolder,
    init: Annotated[
        str | None, Option(help="What the student starts from.  [default: the average, or the best member]")
    ] = None,
    arch: Annotated[
        str | None, Option(help="The student's architecture.  [default: the best member's]")
    ] = None,
    preset: Annotated[
        str | None, Option(help="paper, small, quick or tiny.  [default: the best member's]")
    ] = None,
    train_split: Annotated[str | None, Option(help="Where it walks.  [default: the best member's]")] = None,
    val_split: Annotated[
        str | None, Option(help="Chooses its weights.  [default: the best member's]")
    ] = None,
    assignments: Assignments = None,
    iterations: Iterations = None,
    seed: Seed = None,
    language: Language = None,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    objects: Objects = None,
    device: Device = "auto",
) -> None:
    """Train one member on an ensemble's scores along its own walks. It costs one member to serve."""
    from vlnse.base.distributed import process_group
    from vlnse.training.config import chosen_settings
    from vlnse.training.distillation import distill
    from vlnse.training.teacher import Teacher
    from vlnse.world.features import features_for

    chosen = chosen_settings(
        None,
        assignments,
        init=init,
        arch=arch,
        preset=preset,
        train_split=train_split,
        val_split=val_split,
        iterations=iterations,
        seed=seed,
        language=language,
    )
    teacher = Teacher(ensemble)
    reuse_freed_memory(2000)  # an iteration frees all its activations at once
    with process_group() as group:
        features = features_for(
            teacher.spec.features, features_file, name=features_name, drop_logits=drop_logits, objects=objects
        )
        if student := distill(teacher, chosen, data, features, out, group.device(device), group):
            print(f"Wrote {student}, which `vlnse eval` and `vlnse-export` take as --ensemble.")
