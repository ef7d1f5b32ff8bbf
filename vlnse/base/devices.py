"""The device on which torch runs."""

import torch

from vlnse.base.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no usable GPU.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.allow_tf32 = False  # on by default, and EnvDrop's LSTM would use it
    return torch.device("cuda", torch.cuda.current_device())
