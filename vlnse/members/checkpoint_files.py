"""Reading the files that torch.save wrote, without running anything in them."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlnse.base.errors import InputError
from vlnse.base.files import refuse_placeholder

# ETPNav saves its settings, which are dicts of Habitat's own classes. They are read as plain ones.
_AS_DICTS: list[Any] = [(OrderedDict, "habitat.config.default.Config"), (OrderedDict, "yacs.config.CfgNode")]


def read_pickle(path: Path) -> Any:
    """Tensors and plain values only: nothing in the file is run."""
    refuse_placeholder(path)
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_AS_DICTS):
            # Mapping the file skips the optimiser's state, which is two thirds of it.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file raises nearly anything from inside torch
        code = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and code:
            raise InputError(
                f"{path} is a pickle that would run code ({code[1]}), so it was not loaded. "
                "If you trust it, save it again with only its tensors."
            ) from None
        raise InputError(f"{path} is not a checkpoint, or is cut off. Download or copy it again.") from None


def authors_weights(saved: Any) -> dict[str, Tensor]:
    """By "<part>/<key>", as their trainers save a model's parts. In a bare state dict the part is empty."""
    whole = saved if isinstance(saved, dict) else {}
    parts = {part: own.get("state_dict") for part, own in whole.items() if isinstance(own, dict)}
    return {
        f"{part}/{re.sub(r'(^|(?<=[.]))module[.]', '', str(key))}": weight
        for part, weights in {"": whole.get("state_dict", whole), **parts}.items()
        if isinstance(weights, dict)
        for key, weight in weights.items()
        if isinstance(weight, Tensor)
    }
