"""Turns the members of an ensemble into a verified ONNX bundle."""
