"""Real servers on loopback, which tests share with the benchmarks."""

from benchmarks.servers import RunningServer, serving, wait_until

__all__ = ["RunningServer", "serving", "wait_until"]
