"""A step's latency while new episodes arrive at random, at rising shares of a server's capacity."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.rows import Row
from benchmarks.servers import load

SHARES = (0.25, 0.5, 0.75, 0.9)


def measure_curve(address: str, capacity: float, seconds: float) -> list[Row]:
    """`capacity` is in episodes a second. The first row is of one robot on an idle server."""
    rows = []
    for share in (0, *SHARES):
        offer = ("--rate", share * capacity) if share else ("--concurrency", 1)
        # Half of capacity has the longest run, since its p99 is the figure that we quote.
        duration = seconds * {0: 0.3, 0.5: 2}.get(share, 1)
        report = load(address, *offer, "--duration", duration, "--wait")
        rows.append(
            {
                "share": share,
                "offered_per_s": report["offered_per_s"] if share else 0,
                "errors": report["errors"],
            }
            | {f"step_{name}": value for name, value in report["step_ms"].items()}
            | {"start_p99": report["start_ms"]["p99"]}
        )
    return rows


def draw_curves(curves: Mapping[str, Sequence[Row]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, (form, rows) in enumerate(curves.items()):
        rates = [row["offered_per_s"] for row in rows]
        for rank, style in (("p99", "o--"), ("p50", "o-")):
            axes.plot(
                rates,
                [row[f"step_{rank}"] for row in rows],
                style,
                color=f"C{place}",
                label=f"{form}, {rank}",
            )
    axes.set(xlabel="New episodes a second (0 is one robot alone)", ylabel="Step, ms", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
