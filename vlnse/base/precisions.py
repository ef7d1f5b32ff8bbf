"""The precisions of members' linear layers. It stands alone, so that `--help` can list them at once."""

from typing import Literal

Precision = Literal["fp32", "fp16", "int8"]
