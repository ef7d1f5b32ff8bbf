"""The `vlnse-export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from vlnse.terminal import new_app, run


def export(
    ensemble: Annotated[Path, Option(help="The ensemble file, such as best.json.")],
    out: Annotated[
        Path | None, Option(help="The bundle's folder. By default best.json gives best.bundle.")
    ] = None,
    precision: Annotated[Literal["fp32"], Option(help="The precision of the weights.")] = "fp32",
) -> None:
    """Export an ensemble as a self-contained ONNX bundle, verified against torch."""
    from vlnse_export.bundling import export_ensemble

    out = out or ensemble.with_suffix(".bundle")
    manifest = export_ensemble(ensemble, out.resolve())
    print(
        f"Wrote {out}: {len(manifest.ensemble.members)} members, {manifest.nbytes / 1e6:.0f} MB "
        f"in {precision}, id {manifest.id}, within {manifest.provenance['largest_error']:.1e} of torch."
    )


def main() -> None:
    app = new_app()
    app.command()(export)
    run(app)
