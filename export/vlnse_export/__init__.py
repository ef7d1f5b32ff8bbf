"""Turns the members of an ensemble into a verified ONNX bundle."""

import os

# Tracing an LSTM makes torch's C++ side warn of shapes that it then gets right. It reads this on import.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
