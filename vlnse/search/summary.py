"""A search's result, as the command prints it."""

from pathlib import Path
from typing import Any

from vlnse.search.comparison import ONLY_ROUTES
from vlnse.search.findings import Findings
from vlnse.search.results import Averaged, Side, table_path


def as_json(findings: Findings, out: Path) -> dict[str, Any]:
    found = findings.provenance
    return {
        "out": str(out),
        "table": str(table_path(out)),
        "members": found.names,
        "metrics": found.selection.ensemble,
        "single": found.single_name,
        **found.model_dump(include={"settings", "candidates", "selection", "holdout", "average", "work"}),
    }


def as_text(findings: Findings, out: Path) -> str:
    found, table = findings.provenance, findings.table
    lines = [f"The best of each size on {table.split}:", "  size    SR %   SPL %  nDTW %  members"]
    for row in table.by_size:
        names = ", ".join(table.candidates[place].name for place in row.members)
        mark = "*" if row.members == findings.team else " "
        figures = " ".join(f"{row.metrics[key]:7.2f}" for key in ("sr", "spl", "ndtw"))
        lines.append(f"{mark} {len(row.members):4} {figures}  {names}")
    for side in filter(None, [found.selection, found.holdout]):
        lines += ["", *_comparison(side, found.single_name)]
    if found.holdout is None:
        lines.append(
            "  Choosing and reporting on the same episodes flatters the gain. --holdout avoids that."
        )
    if found.average:
        lines += ["", *_average(found.average, found.settings.metric, len(found.names), out)]
    work = found.work
    lines += [
        "",
        f"Tried {work.ensembles:,} ensembles of {found.candidates} contenders in {work.seconds:,.0f} s, with "
        f"{work.encodes:,} member-encodes and {work.steps:,} member-steps.",
        f"Wrote the one marked * to {out}, and the table of all to {table_path(out)}.",
    ]
    return "\n".join(lines)


def _comparison(side: Side, single: str) -> list[str]:
    extent = "only routes held out" if side.caveat == ONLY_ROUTES else "not held out"
    status = "held out" if side.held_out else f"{extent}: {side.caveat}"
    lines = [f"On {side.split} ({side.ensemble['episodes']:,.0f} episodes; {status}):"]
    lines += [
        f"  {key.upper():3} {side.ensemble[key]:6.2f} against {side.single[key]:.2f} for {single}: "
        f"{side.gain[key]}"
        for key in ("sr", "spl")
    ]
    if side.truncated:
        lines.append(f"  Instructions that were too long, and lost their end: {side.truncated:,}.")
    return lines


def _average(average: Averaged, metric: str, members: int, out: Path) -> list[str]:
    verdict = (
        f"It does as well as the ensemble, at 1/{members} of the cost. "
        f"`vlnse average --ensemble {out}` writes it."
        if average.as_good
        else "The ensemble does better."
    )
    return [
        f"One model with the mean of these members' weights, on {average.split}:",
        f"  {metric.upper():3} {average.metrics[metric]:6.2f}, against the ensemble: {average.gain[metric]}",
        f"  {verdict}",
    ]
