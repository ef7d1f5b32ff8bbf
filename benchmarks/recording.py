"""What `--record` costs, in steps a second at full load.

Two servers of one bundle take turns, one of which records. Each episode has 7 steps of four candidates with
2,048 features, which is 32 KB a step. The load comes from `vlnse-client load`, on the same machine.
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.members import make_bundle, make_full_size
from benchmarks.rows import show
from benchmarks.servers import load, serving
from vlnse_export.bundling import export_members


def compare(name: str, bundle: Path, clients: int, seconds: float, rounds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(bundle) as plain,
        serving(bundle, "--record", folder) as recording,
    ):
        rates: dict[str, list[float]] = {plain.address: [], recording.address: []}
        for turn in range(rounds):
            for address in sorted(rates, reverse=bool(turn % 2)):  # so that a drift favours neither
                report = load(address, "--concurrency", clients, "--duration", seconds, "--steps", 7)
                if report["errors"]:
                    raise RuntimeError(report["error_messages"])
                rates[address].append(report["steps_per_s"])
        lost = sum(count for key, count in recording.metrics().items() if "recordings_lost_total" in key)
    off, on = rates.values()
    show(
        {
            "members": name,
            "clients": clients,
            "steps_per_s": statistics.mean(off),
            "steps_per_s_recording": statistics.mean(on),
            "cost_percent": 100 * (1 - sum(on) / sum(off)),
            "cost_percent_by_round": [round(100 * (1 - b / a), 1) for a, b in zip(off, on, strict=True)],
            "recordings_lost": lost,
        }
    )


def main(bundle: Path | None = None, seconds: float = 10, rounds: int = 4) -> None:
    """The cost of recording, with four full-size members or --bundle, and with the smallest member."""
    with tempfile.TemporaryDirectory() as folder:
        name = bundle.name if bundle else "4 full-size"
        if bundle is None:
            bundle = Path(folder) / "full.bundle"
            export_members([make_full_size(seed=seed) for seed in range(4)], "sum", bundle, {})
        compare(name, bundle, 16, seconds, rounds)
        compare("1 smallest", make_bundle(Path(folder), members=1, width=2048), 64, seconds / 3, rounds)
