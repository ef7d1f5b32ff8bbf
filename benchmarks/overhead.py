"""What serving costs a step when the model costs almost nothing.

One 64-wide member of one layer reads four candidates of 2,048 features (32 KB a step). The load comes
from `vlnse-client load`, in another process. `--peer` names a command to time in the same run: it must
print a JSON line with `clients`, `steps_per_s` and `step_ms_p50` for 1 client and for 64.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.members import make_bundle
from benchmarks.rows import time_peer
from benchmarks.servers import load, serving
from vlnse.base.terminal import note, print_json

CLIENTS = (1, 64)


def time_ours(address: str, clients: int, seconds: float, steps: int) -> dict[str, Any]:
    report = load(address, "--concurrency", clients, "--duration", seconds, "--steps", steps)
    if report["errors"]:
        raise RuntimeError(report["error_messages"])
    return {"clients": clients, "steps_per_s": report["steps_per_s"], "step_ms_p50": report["step_ms"]["p50"]}


def main(peer: str | None = None, seconds: float = 6, rounds: int = 2, workers: int = 2) -> None:
    """The server's own cost, with a model that costs almost nothing."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        bundle = make_bundle(Path(folder), members=1, width=2048)
        for _ in range(rounds):
            with serving(bundle) as server:
                # Episodes as long as R2R's pay for a stream and a start every 7 steps; long ones hardly do.
                for steps in (7, 200):
                    for clients in CLIENTS:
                        rows.append(
                            (f"episodes_of_{steps}", time_ours(server.address, clients, seconds, steps))
                        )
                        note(str(rows[-1]))
            with serving(bundle, "--workers", workers) as server:
                for clients in CLIENTS:
                    rows.append(
                        (
                            f"episodes_of_7_on_{workers}_workers",
                            time_ours(server.address, clients, seconds, 7),
                        )
                    )
                    note(str(rows[-1]))
            for row in time_peer(peer) if peer else []:
                rows.append(("peer", row))
                note(str(rows[-1]))

    def median(name: str, clients: int, key: str) -> float:
        return float(
            statistics.median(row[key] for own, row in rows if (own, row["clients"]) == (name, clients))
        )

    results = {
        name: {
            "step_ms_at_1": median(name, 1, "step_ms_p50"),
            "steps_per_s_at_64": median(name, 64, "steps_per_s"),
        }
        for name, _ in rows
    }
    if theirs := results.get("peer"):
        for ours in results.values():
            ours.update(
                {f"{key}_over_peer": ours[key] / theirs[key] for key in ("step_ms_at_1", "steps_per_s_at_64")}
            )
    print_json(results)
