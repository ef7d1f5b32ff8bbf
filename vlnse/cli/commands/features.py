from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from vlnse.base.terminal import print_json
from vlnse.cli.options import AsJson, Device


def command(
    images: Annotated[
        Path, Argument(help="Holds panoramas as <scan>/<viewpoint>.jpg, rings of photos, or skyboxes.")
    ],
    encoder: Annotated[
        str, Option(help="A transformers vision model's name or folder, such as facebook/dinov2-small.")
    ],
    out: Annotated[Path, Option(help="The HDF5 file. The same command resumes it, or adds new pictures.")],
    data: Annotated[
        Path | None, Option(help="The folder with connectivity/: viewpoints' names, and skyboxes' poses.")
    ] = None,
    precision: Annotated[Literal["fp32", "int8"], Option(help="int8 is quicker, on a CPU.")] = "fp32",
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Cut the 36 views of each viewpoint from its pictures, and encode them."""
    from vlnse.pictures.extraction import extract_features

    int8 = None
    if precision == "int8":
        from vlnse_export.encoder import in_int8

        int8 = in_int8
    spec, viewpoints, encoded = extract_features(images, encoder, out, data, device, int8)
    if as_json:
        print_json({"viewpoints": viewpoints, "encoded": encoded, "encoder": spec.model_dump(mode="json")})
    else:
        print(
            f"{out} holds {viewpoints} viewpoints ({encoded} encoded now), {spec.width} wide, by {spec.name}."
        )
