"""The `vlnse-export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from vlnse.errors import InputError
from vlnse.terminal import new_app, run


def export(
    ensemble: Annotated[Path, Option(help="The ensemble file, such as best.json.")],
    out: Annotated[
        Path | None, Option(help="The bundle's folder. By default best.json gives best.bundle.")
    ] = None,
    precision: Annotated[Literal["fp32"], Option(help="The precision of the weights.")] = "fp32",
    encoder: Annotated[
        str | None, Option(help="Where the picture encoder that the members record is now, if it has moved.")
    ] = None,
    no_encoder: Annotated[
        bool, Option("--no-encoder", help="Leave the picture encoder out. Robots must then send features.")
    ] = False,
) -> None:
    """Export an ensemble as a self-contained ONNX bundle, verified against torch."""
    if encoder and no_encoder:
        raise InputError("Give either --encoder or --no-encoder.")
    from vlnse.bundle.encoder import bundled_encoder
    from vlnse_export.bundling import export_ensemble

    out = out or ensemble.with_suffix(".bundle")
    manifest = export_ensemble(ensemble, out.resolve(), encoder or not no_encoder)
    print(
        f"Wrote {out}: {len(manifest.ensemble.members)} members, {manifest.nbytes / 1e6:.0f} MB "
        f"in {precision}, id {manifest.id}, within {manifest.provenance['largest_error']:.1e} of torch."
    )
    if spec := bundled_encoder(manifest):
        print(f"It takes pictures: {spec.name}, within {manifest.provenance['encoder_error']:.1e} of torch.")


def main() -> None:
    app = new_app()
    app.command()(export)
    run(app)
