"""The study's table and figure."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from study.results import Row
from vlnse.search.comparison import Interval

# Success on val_unseen in Qin et al.'s tables 2 to 4.
PAPER = {
    ("prevalent-0", "best snapshot"): 63,
    ("prevalent-0", "searched"): 65.55,
    ("past-action", "best snapshot"): 63.47,
    ("past-action", "searched"): 65.26,
    ("mixed", "searched"): 66.67,
    ("oscar", "best snapshot"): 59,
    ("oscar", "searched"): 59.73,
    ("envdrop", "best snapshot"): 52,
    ("envdrop", "searched"): 53.34,
    ("R4R", "best snapshot"): 37.29,
    ("R4R", "searched"): 39,
}


def as_markdown(rows: Sequence[Row]) -> str:
    def gain(interval: Interval | None) -> str:
        return f"{interval.gain:+.1f} ({interval.low:+.1f} to {interval.high:+.1f})" if interval else ""

    lines = [
        ["Run", "Policy", "Members", "Paper's SR", "Whole SR", "Whole SPL", "Held-out SR", "Held-out gain"],
        ["---"] * 8,
    ]
    lines += [
        [
            "" if row.held_out_gain else row.group,
            row.policy,
            str(row.members),
            str(PAPER.get((row.group, row.policy), "")),
            *(f"{value:.1f}" for value in (row.whole["sr"], row.whole["spl"], row.held_out["sr"])),
            gain(row.held_out_gain),
        ]
        for row in rows
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(rows: Sequence[Row], path: Path) -> None:
    gains = {f"{row.group}: {row.policy}": row.held_out_gain for row in rows if row.held_out_gain}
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
