"""The `vlnse-export` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.errors import InputError, some_of
from vlnse.base.precisions import Precision
from vlnse.base.terminal import Version, new_app, run
from vlnse.cli.options import (
    DropLogits,
    FeaturesName,
    Language,
    MinAgreement,
    Objects,
    Recorded,
    RecordedModel,
)


def export(
    ensemble: Annotated[Path, Option(help="The ensemble file, such as best.json.")],
    out: Annotated[
        Path | None, Option(help="The bundle's folder. By default best.json gives best.bundle.")
    ] = None,
    precision: Annotated[
        Precision, Option(help="Of the linear layers: int8 for a CPU, fp16 for a GPU.")
    ] = "fp32",
    min_agreement: MinAgreement = 0.99,
    data: Annotated[
        Path | None, Option(help="With --features and --split: measure agreement on these.")
    ] = None,
    features: Annotated[Path | None, Option(help="Their view features, as TSV or HDF5.")] = None,
    split: Annotated[str | None, Option(help="Their split's name, such as val_unseen, or file.")] = None,
    recordings: Recorded = None,
    model: RecordedModel = None,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    objects: Objects = None,
    language: Language = None,
    encoder: Annotated[
        str | None, Option(help="Where the picture encoder that the members record is now, if it has moved.")
    ] = None,
    pictures: Annotated[
        Path | None,
        Option(help="Photos on which to check an int8 encoder, and with --split the decisions that follow."),
    ] = None,
    no_encoder: Annotated[
        bool, Option("--no-encoder", help="Leave the picture encoder out. Robots must then send features.")
    ] = False,
    plan: Annotated[
        bool,
        Option(
            "--plan",
            help="Add what plans need: the buildings of --data, or only those of --split, with their "
            "--features, and the ensemble's speaker and plan calibration.",
        ),
    ] = False,
    version: Version = False,
) -> None:
    """Export an ensemble as a self-contained ONNX bundle, verified against torch."""
    if encoder and no_encoder:
        raise InputError("Give either --encoder or --no-encoder.")
    if plan and not (data and features):
        raise InputError(
            "--plan puts buildings into the bundle. Say where they are with --data and --features."
        )
    if pictures and (no_encoder or precision != "int8"):
        raise InputError("--pictures checks an int8 encoder. Give --precision int8, and not --no-encoder.")
    on_split = split if plan else data or features or split
    if recordings and on_split:
        raise InputError("Measure agreement either on --recordings, or on --data, --features and --split.")
    if on_split and not (data and features and split):
        raise InputError(
            "To measure agreement on your own episodes, give all of --data, --features and --split."
        )
    from vlnse.base.files import parse
    from vlnse.bundle.agreement import Agreement
    from vlnse.bundle.encoder import bundled_encoder
    from vlnse.pictures.folders import find_viewpoints
    from vlnse.planning.survey import read_buildings
    from vlnse.recordings.episodes import Recordings
    from vlnse.runtimes.ort import silence_log
    from vlnse.world.graph import load_graphs
    from vlnse.world.splits import load_split
    from vlnse_export.bundling import Options, export_ensemble
    from vlnse_export.trial import RecordedTrial, SplitTrial, Trial

    silence_log()
    out = out or ensemble.with_suffix(".bundle")
    trial: Trial | None = RecordedTrial(Recordings(recordings).of_model(model, out)) if recordings else None
    if data and features and split:
        trial = SplitTrial(
            load_split(data, split, language, objects=objects), features, features_name, drop_logits, objects
        )
    buildings = None
    if plan and data and features:
        graphs = trial.split.graphs if isinstance(trial, SplitTrial) else load_graphs(data)
        buildings = partial(
            read_buildings, graphs=graphs, features_file=features, name=features_name, drop_logits=drop_logits
        )
    photos = find_viewpoints(pictures, data) if pictures else []
    manifest = export_ensemble(
        ensemble,
        out.resolve(),
        Options(precision, min_agreement, trial, encoder or not no_encoder, photos, buildings),
    )
    print(
        f"Wrote {out}: {len(manifest.spec.members)} members, {manifest.nbytes / 1e6:.0f} MB "
        f"in {precision}, id {manifest.id}, within {manifest.provenance['largest_error']:.1e} of torch."
    )
    if trial or precision != "fp32":
        agreement = Agreement.model_validate(manifest.provenance["agreement"])
        success = " Success is {exported:.2f}%, against {exact:.2f}%." if agreement.success else ""
        print(f"{agreement}.{success.format(**agreement.success)}")
    shares = parse(list[float], manifest.provenance.get("shares_in_fp32", []), out)
    for member, share in zip(manifest.spec.members, shares, strict=False):
        if share:
            print(f"{share:.0%} of {member.name}'s arithmetic stays in fp32, for accuracy.")
    if buildings:
        helper = "with its speaker" if "speaker_error" in manifest.provenance else "without a speaker"
        print(f"It plans in {some_of(graphs)}, {helper}.")
    if (spec := bundled_encoder(manifest)) and (cosine := manifest.provenance.get("encoder_cosine")):
        views = "these pictures" if pictures else "made-up views. Check it on real ones with --pictures"
        print(f"It takes pictures: {spec.name} in int8, with a cosine of {cosine:.4f} to torch on {views}.")
    elif spec:
        print(f"It takes pictures: {spec.name}, within {manifest.provenance['encoder_error']:.1e} of torch.")


def main() -> None:
    app = new_app()
    app.command()(export)
    run(app)
