"""What `--device` may say. It stands alone, since serving a bundle imports no torch."""

import re

from vlnse.base.errors import InputError


def check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", str(name)):
        raise InputError(f"The device is auto, cpu or cuda, or one GPU such as cuda:1, not {name!r}.")
    return name


def demands_gpu(name: str) -> bool:
    return check_device(name).startswith("cuda")


def gpu_number(name: str) -> int | None:
    """The N of cuda:N, which counts the GPUs that CUDA_VISIBLE_DEVICES leaves."""
    number = check_device(name).partition(":")[2]
    return int(number) if number else None
