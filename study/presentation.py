"""The study's table and figure."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from study.results import Row
from vlnse.search.comparison import Interval


def as_markdown(rows: Sequence[Row]) -> str:
    def gain(interval: Interval | None) -> str:
        return f"{interval.gain:+.1f} ({interval.low:+.1f} to {interval.high:+.1f})" if interval else ""

    lines = [
        [
            "" if row.gain else row.group,
            row.policy,
            f"{row.members:.2g}",
            *(f"{row.metrics[key]:.1f}" for key in ("sr", "spl")),
            gain(row.gain),
        ]
        for row in rows
    ]
    return _markdown(["Run", "Policy", "Members", "SR", "SPL", "Gain in SR"], lines)


def rules_as_markdown(gains: dict[str, dict[str, float]]) -> str:
    rules = next(iter(gains.values()))
    lines = [[rule, *(f"{own[rule]:+.1f}" for own in gains.values())] for rule in rules]
    return _markdown(["Rule", *map(str.capitalize, gains)], lines)


def _markdown(head: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *lines])


def draw(rows: Sequence[Row], path: Path) -> None:
    gains = {f"{row.group}: {row.policy}": row.gain for row in rows if row.gain}
    figure = Figure(figsize=(8, 0.8 + 0.2 * len(gains)), layout="constrained")
    axes = figure.subplots()
    for label, interval in gains.items():
        colour = "#1f5fbf" if interval.low > 0 else "#5b6472"
        axes.plot([interval.low, interval.high], [label, label], color=colour)
        axes.plot(interval.gain, label, "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="Points of success over the best snapshot, held out (95%)", ylim=(len(gains), -1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", color="#e3e6ea")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
