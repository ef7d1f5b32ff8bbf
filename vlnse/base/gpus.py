"""What NVIDIA's driver says of the GPUs. It needs neither torch nor ONNX Runtime."""

import os
import subprocess
from itertools import takewhile


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them, in the order in which cuda:N counts them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda name: name and name[0] != "-", map(str.strip, listed.split(","))))
    return _ask_driver("uuid").split()


def free_gpu_bytes(number: int = 0) -> int | None:
    """Of cuda:`number`. None where the driver does not say, as on a Jetson, whose GPU uses main memory."""
    gpu = [*visible_gpus()[number:], str(number)][0]
    free = _ask_driver("memory.free", f"--id={gpu}").strip()
    return 2**20 * int(free) if free.isdigit() else None


def _ask_driver(field: str, *flags: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *flags]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
