"""How the server's throughput and memory grow with cores and workers.

The load comes from `vlnse-client load` on the same machine, with 8 episodes of 7 steps open for each core.
"""

from pathlib import Path

from benchmarks.rows import show
from benchmarks.servers import load, serving
from vlnse.base.machine import usable_cores


def proportional_mb(pid: int) -> float:
    """Resident memory, with each shared page divided among the processes that map it."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def main(bundle: Path, seconds: float = 10, workers: int = 2) -> None:
    """One process on one core, one on all cores, and --workers on all cores."""
    for count, threads in ((1, 1), (1, usable_cores()), (workers, usable_cores())):
        with serving(bundle, "--workers", count, "--threads", threads) as server:
            report = load(server.address, "--concurrency", 8 * threads, "--duration", seconds, "--warmup", 3)
            if report["errors"]:
                raise RuntimeError(report["error_messages"])
            pids = [server.process.pid, *(line["pid"] for line in server.events("worker_ready"))]
            memory = sum(map(proportional_mb, pids))
        show(
            {"workers": count, "threads": threads, "steps_per_s": report["steps_per_s"], "memory_mb": memory}
        )
