from pathlib import Path
from typing import Annotated

from typer import Option


def command(
    ensemble: Annotated[Path, Option(help="An ensemble file whose members come from one run.")],
    out: Annotated[Path | None, Option(help="Default: a/best.json gives a/best.average.safetensors.")] = None,
) -> None:
    """Average an ensemble's weights into one snapshot, which costs as little to serve as one member."""
    from vlnse.base.files import check_output
    from vlnse.members.averaging import average_of, is_average
    from vlnse.members.ensemble_file import read_ensemble_file
    from vlnse.members.loading import load_members
    from vlnse.members.snapshot import SUFFIX, save_snapshot

    file = read_ensemble_file(ensemble)
    paths = [Path(entry.path) for entry in file.members]
    out = out or ensemble.with_name(f"{ensemble.stem}.average{SUFFIX}")
    check_output(out, "an earlier average", is_average, inputs=paths)
    save_snapshot(out, average_of(file, load_members(file.members)))
    predictor = ', "waypoints": ...' if file.waypoints else ""
    print(
        f"Wrote {out}. To evaluate or export it, list it in an ensemble file: "
        f'{{"members": ["{out.name}"]{predictor}}}'
    )
