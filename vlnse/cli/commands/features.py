from pathlib import Path
from typing import Annotated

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
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Cut the 36 views of each viewpoint from its pictures, and encode them."""
    from vlnse.pictures.extraction import extract_features

    spec, viewpoints, encoded = extract_features(images, encoder, out, data, device)
    if as_json:
        print_json({"viewpoints": viewpoints, "encoded": encoded, "encoder": spec.model_dump(mode="json")})
    else:
        print(
            f"{out} holds {viewpoints} viewpoints ({encoded} encoded now), {spec.width} wide, by {spec.name}."
        )
