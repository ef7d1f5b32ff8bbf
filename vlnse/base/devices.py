"""The device on which torch runs, and its threads."""

import ctypes
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vlnse.base.device_names import demands_gpu, gpu_number
from vlnse.base.errors import InputError
from vlnse.base.machine import is_forked

_TORCH = ctypes.CDLL(torch._C.__file__)  # and through it, the OpenMP and MKL that torch really uses
_set_openmp, _set_mkl = (
    getattr(_TORCH, name, int) for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """For this thread and this block alone. `torch.set_num_threads` also sets later threads' default."""
    before = torch.get_num_threads()
    count = 1 if is_forked() else count or before  # OpenMP would wait for ever for the parent's threads
    if count == before:
        yield
        return
    _set_openmp(count)
    mkl_before = _set_mkl(count)
    try:
        yield
    finally:
        _set_openmp(before)
        _set_mkl(mkl_before)


def choose_device(name: str) -> torch.device:
    """`auto` does without a GPU that is unfit, and says why. `cuda` and `cuda:N` are then refused."""
    if name == "cpu":
        return torch.device("cpu")
    if (number := gpu_number(name)) is None:
        number = torch.cuda.current_device() if torch.cuda.is_available() else 0
    if not (fault := _fault(number)):
        torch.backends.cudnn.allow_tf32 = False  # on by default, and EnvDrop's LSTM would use it
        return torch.device("cuda", number)
    if demands_gpu(name):
        raise InputError(f"--device {name} was asked for, but {fault}.")
    if torch.cuda.is_available():  # of a driver that is too old, torch warns by itself
        logging.getLogger(__name__).warning("Using the CPU, since %s.", fault)
    return torch.device("cpu")


def _fault(number: int) -> str | None:
    if not torch.cuda.is_available():
        built = (
            f"CUDA {torch.version.cuda}, which the driver must support" if torch.version.cuda else "CPUs only"
        )
        return f"torch finds no usable GPU. It is built for {built}"
    if number >= (count := torch.cuda.device_count()):
        return f"the last GPU here is cuda:{count - 1}"
    major, minor = torch.cuda.get_device_capability(number)
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < oldest:
        return (
            f"GPU {number} has compute capability {major}.{minor}, and this torch needs {oldest / 10} or more"
        )
    return None
