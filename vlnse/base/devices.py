"""The device on which torch runs."""

import torch

from vlnse.base.device_names import demands_gpu, gpu_number
from vlnse.base.errors import InputError


def choose_device(name: str) -> torch.device:
    if demands_gpu(name) and not torch.cuda.is_available():
        raise InputError(f"--device {name} was asked for, but torch finds no usable GPU.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    number, count = gpu_number(name), torch.cuda.device_count()
    if number is not None and number >= count:
        raise InputError(f"--device {name} was asked for, but the last GPU here is cuda:{count - 1}.")
    torch.backends.cudnn.allow_tf32 = False  # on by default, and EnvDrop's LSTM would use it
    return torch.device("cuda", torch.cuda.current_device() if number is None else number)
