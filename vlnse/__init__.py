"""Snapshot ensembles for vision-and-language navigation."""

import os

# ONNX Runtime's wheels report usage to their maker unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
