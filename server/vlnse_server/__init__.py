"""The gRPC server. It serves a bundle without torch."""
