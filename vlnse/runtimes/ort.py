"""ONNX Runtime, without telemetry. Import it from here."""

import os

# Its wheels report usage to their maker unless this is 1 while they are imported. Only a 0 asks for that.
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_chosen = os.environ.get(_TELEMETRY)
os.environ[_TELEMETRY] = "0" if _chosen == "0" else "1"
try:
    import onnxruntime  # noqa: TID251
finally:
    if _chosen is None:
        del os.environ[_TELEMETRY]
    else:
        os.environ[_TELEMETRY] = _chosen

__all__ = ["CPU", "CUDA", "onnxruntime", "silence_log"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def silence_log() -> None:
    """For a command's entry point, as it holds for the whole process. Failures reach us as exceptions."""
    onnxruntime.set_default_logger_severity(4)
