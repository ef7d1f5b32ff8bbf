"""ONNX Runtime, without telemetry. Import it from here."""

import os

# Its wheels report usage to their maker unless this is set while they are imported.
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_chosen = _TELEMETRY in os.environ
os.environ.setdefault(_TELEMETRY, "1")
try:
    import onnxruntime  # noqa: TID251
finally:
    if not _chosen:
        del os.environ[_TELEMETRY]

__all__ = ["CPU", "CUDA", "onnxruntime", "silence_log"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def silence_log() -> None:
    """For a command's entry point, as it holds for the whole process. Failures reach us as exceptions."""
    onnxruntime.set_default_logger_severity(4)
