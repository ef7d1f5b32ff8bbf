"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.device_names import check_device

_DATA = Option("--data", help="Folder with R2R_<split>.json and connectivity/.")
_FEATURES = Option("--features", help="View features, as TSV or HDF5.")
_SPLIT = Option("--split", help="A split's name, such as val_unseen, or a file's path.")
Data = Annotated[Path, _DATA]
OptionalData = Annotated[Path | None, _DATA]
Features = Annotated[Path, _FEATURES]
OptionalFeatures = Annotated[Path | None, _FEATURES]
SplitName = Annotated[str, _SPLIT]
OptionalSplit = Annotated[str | None, _SPLIT]
Recorded = Annotated[
    list[Path] | None,
    Option("--recordings", help="In the place of a split, a folder from vlnse-server --record; repeatable."),
]
RecordedModel = Annotated[
    str | None,
    Option(
        "--model", help="Which model's recorded episodes, if there are several. Default: the one so named."
    ),
]
Language = Annotated[
    str | None, Option("--language", help="For RxR: keep instructions in this language, such as en or en-IN.")
]
RunFolder = Annotated[Path, Option("--out", help="The run's folder. The same command resumes it.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting, such as model.hidden=256.")
]
Iterations = Annotated[int | None, Option("--iterations", help="In place of the preset's.")]
Seed = Annotated[int | None, Option("--seed", help="[default: 0]")]
Device = Annotated[
    str,
    Option(
        "--device",
        metavar="[auto|cpu|cuda|cuda:N]",
        callback=check_device,
        help="auto takes CUDA where that works.",
    ),
]
MinAgreement = Annotated[
    float,
    Option("--min-agreement", min=0, max=1, help="The least share of decisions that must equal fp32's."),
]
AsJson = Annotated[
    bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
DropLogits = Annotated[
    bool, Option("--drop-logits", help="Leave out the 1,000 class scores that end each view in some files.")
]
Objects = Annotated[
    Path | None, Option("--objects", help="For REVERIE: the objects' features, as HDF5 or an LMDB folder.")
]
FeaturesName = Annotated[
    str | None,
    Option(
        "--features-name", help="What the features are, such as places365, where their file does not say."
    ),
]
