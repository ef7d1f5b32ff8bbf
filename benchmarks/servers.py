"""Runs the real `vlnse-server` on loopback, for benchmarks and tests."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

SERVER = (str(Path(sys.executable).with_name("vlnse-server")),)


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.02)


class RunningServer:
    def __init__(
        self,
        bundle: Path,
        *flags: object,
        env: Mapping[str, str] | None = None,
        program: Sequence[str] = SERVER,
    ) -> None:
        """`bundle` may be an ensemble file, or a folder of bundles. `flags` may name other ports."""
        is_folder = any(Path(bundle).glob("*.bundle"))
        source = "--ensemble" if Path(bundle).suffix == ".json" else "--bundles" if is_folder else "--bundle"
        command = [*program, source, bundle, "--port", 0, "--metrics-port", 0, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=env)
        self.lines: list[str] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            wait_until(lambda: self.events("ready") or not self._reader.is_alive(), 120)
            if not self.events("ready"):
                raise RuntimeError(f"vlnse-server did not start:\n{''.join(self.lines)}")
        except BaseException:
            self.stop()
            raise
        [ready] = self.events("ready")
        self.address: str = ready["address"]
        self.metrics_address: str = ready["metrics"]

    def events(self, name: str) -> list[dict[str, Any]]:
        logged = (json.loads(line) for line in self.lines[:] if line.startswith("{"))
        return [event for event in logged if event["event"] == name]

    def get(self, path: str) -> str:
        with build_opener(ProxyHandler({})).open(f"http://{self.metrics_address}{path}", timeout=30) as reply:
            return str(reply.read().decode())

    def metrics(self) -> dict[str, float]:
        """By the series' name with its labels, as in the scrape."""
        rows = (line.rsplit(" ", 1) for line in self.get("/metrics").splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in rows}

    def memory_mb(self, field: str = "VmRSS") -> float:
        """Resident memory, or with "VmHWM" its peak. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def _read(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            for line in stream:
                self.lines.append(line)


@contextmanager
def serving(bundle: Path, *flags: object, **options: Any) -> Iterator[RunningServer]:
    server = RunningServer(bundle, *flags, **options)
    try:
        yield server
    finally:
        server.stop()


def load(address: str, *flags: object) -> dict[str, Any]:
    """The report of `vlnse-client load`, with its exit status under "status"."""
    command = [Path(sys.executable).with_name("vlnse-client"), "load", address, "--json", *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not result.stdout:
        raise RuntimeError(result.stderr)
    return {**json.loads(result.stdout), "status": result.returncode}
