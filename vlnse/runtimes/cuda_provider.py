"""Whether ONNX Runtime can use a GPU, and if not, why. By itself it logs a line and falls back to the CPU."""

import ctypes
import logging
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from threading import Lock

from vlnse.base.device_names import demands_gpu, gpu_number
from vlnse.base.errors import InputError
from vlnse.runtimes.ort import CPU, CUDA, onnxruntime

DRIVER = "libcuda.so.1"
# By CUDA's major version: the oldest driver and compute capability that it supports.
_NEEDS = {12: (525, (5, 0)), 13: (580, (7, 5))}
_CAPABILITY = 75, 76  # the driver's numbers for these two attributes
_NO_GPU = "NVIDIA's driver finds no GPU"
_LOCK = Lock()  # members load side by side


def uses_cuda(device: str) -> bool:
    """`auto` does without a GPU that is unfit, and says why. `cuda` and `cuda:N` are then refused."""
    with _LOCK:
        return device != "cpu" and _decide(device)


@cache
def _decide(device: str) -> bool:
    fault = _fault(gpu_number(device) or 0)
    if fault and demands_gpu(device):
        raise InputError(f"--device {device} was asked for, but {fault}.")
    if fault and not fault.startswith(_NO_GPU) and _has_gpu_device():
        logging.getLogger(__name__).warning("Using the CPU, since %s.", fault)
    return not fault


def _has_gpu_device() -> bool:
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))  # the second is WSL's


def _fault(number: int) -> str | None:
    if CUDA not in onnxruntime.get_available_providers():
        return "this ONNX Runtime has no CUDA provider. On x86-64 Linux, `onnxruntime-gpu` has one"
    return _driver_fault(number, int(onnxruntime.cuda_version.partition(".")[0])) or _library_fault()


def _driver_fault(number: int, cuda: int) -> str | None:
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError as error:
        return f"NVIDIA's driver cannot be loaded ({error}). If there is one, check LD_LIBRARY_PATH"

    def ask(function: str, *arguments: int) -> int:
        getattr(driver, function)(ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    oldest_driver, oldest_card = _NEEDS.get(cuda, _NEEDS[max(_NEEDS)])
    if (supported := ask("cuDriverGetVersion") // 1000) < cuda:
        return (
            f"NVIDIA's driver supports only CUDA {supported}, and this ONNX Runtime is built for "
            f"CUDA {cuda}, which needs driver {oldest_driver} or newer"
        )
    if status := driver.cuInit(0):
        return f"{_NO_GPU} (CUDA error {status})"
    if number >= (count := ask("cuDeviceGetCount")):
        return f"the last GPU here is cuda:{count - 1}"
    major, minor = (ask("cuDeviceGetAttribute", each, ask("cuDeviceGet", number)) for each in _CAPABILITY)
    if (major, minor) < oldest_card:
        return (
            f"GPU {number} has compute capability {major}.{minor}, and this ONNX Runtime is built for "
            f"CUDA {cuda}, which needs {oldest_card[0]}.{oldest_card[1]} or more"
        )
    return None


def _library_fault() -> str | None:
    with redirect_stdout(StringIO()) as printed:
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed, and prints what it cannot
    failures = [line for line in printed.getvalue().splitlines() if line.startswith("Failed to load")]
    if failures:
        return f"a CUDA library is missing ({failures[0]}). Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    return None


def open_on_cuda(path: Path, options: onnxruntime.SessionOptions, gpu: int) -> onnxruntime.InferenceSession:
    providers = [(CUDA, {"use_tf32": "0", "device_id": gpu}), CPU]
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers, enable_fallback=False)
        if session.get_providers()[0] == CUDA:
            return session
        # A session only logs why its provider did not load. This raises the same error.
        library = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
        onnxruntime.register_execution_provider_library(CUDA, str(library))
        reason = "It gave no reason"
    except Exception as error:  # its exceptions have no common base
        reason = str(error).strip()
    raise InputError(f"ONNX Runtime could not use GPU {gpu}, though --device cpu may work. {reason}")
