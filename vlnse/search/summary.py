"""A search's result, as the command prints it."""

import shlex
from pathlib import Path
from typing import Any

from vlnse.search.comparison import ONLY_ROUTES
from vlnse.search.findings import Findings
from vlnse.search.results import Averaged, BestOfSize, Provenance, Side, Table, table_path
from vlnse.search.strategy import Metrics


def as_json(findings: Findings, out: Path) -> dict[str, Any]:
    found = findings.provenance
    return {
        "out": str(out),
        "table": str(table_path(out)),
        "members": found.names,
        "metrics": found.selection.ensemble,
        "single": found.single_name,
        "sizes": [
            row.model_dump()
            | {"members": _names(findings.table, row), "file": row.file and str(out.with_name(row.file))}
            for row in findings.table.by_size
        ],
        **found.model_dump(
            include={"settings", "candidates", "selection", "holdout", "verdict", "average", "work"}
        ),
    }


def as_text(findings: Findings, out: Path) -> str:
    found, work = findings.provenance, findings.provenance.work
    lines = [
        f"Tried {work.ensembles:,} ensembles of {found.candidates} contenders in {work.seconds:,.0f} s, with "
        f"{work.encodes:,} member-encodes and {work.steps:,} member-steps.",
        f"{table_path(out)} lists them all. The one marked * below, against the best snapshot:",
    ]
    for side in filter(None, [found.selection, found.holdout]):
        lines += ["", *_comparison(side, found.single_name)]
    if found.holdout is None:
        lines.append(
            "  Choosing and reporting on the same episodes flatters the gain. --holdout avoids that."
        )
    if found.average:
        lines += ["", *_average(found.average, found.settings.metric, len(found.names), out)]
    return "\n".join([*lines, "", *_success_against_cost(findings), "", *_advice(found, out)])


def _headline(metrics: Metrics) -> list[str]:
    return [key for key in ("sr", "spl", "rgs", "rgspl") if key in metrics]


def _names(table: Table, row: BestOfSize) -> list[str]:
    return [table.candidates[place].name for place in row.members]


def _success_against_cost(findings: Findings) -> list[str]:
    table = findings.table
    splits = [name for name in (table.split, table.holdout_split) if name]
    keys = _headline(table.by_size[0].metrics)
    lines = [["", "size", "weights", *[f"{key.upper()} %" for key in keys] * len(splits), "file", "members"]]
    for row in table.by_size:
        sides = filter(None, [row.metrics, row.holdout_metrics])
        lines.append(
            [
                "*" if row.members == findings.team else "",
                str(len(row.members)),
                f"{(row.weights or 0) / 1e6:.1f}M",
                *(f"{metrics[key]:.2f}" for metrics in sides for key in keys),
                row.file or "-",
                ", ".join(_names(table, row)),
            ]
        )
    *numbers, file, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        f"Success against cost, on {' and then on '.join(splits)}:",
        *("  ".join([*map(str.rjust, line, numbers), line[-2].ljust(file), line[-1]]) for line in lines),
    ]


def _advice(found: Provenance, out: Path) -> list[str]:
    serve = f"Serve {out}: `vlnse-export --ensemble {shlex.quote(str(out))}` makes its bundle."
    if (verdict := found.verdict) is None:
        return [serve, f"It has the highest {found.settings.metric.upper()} on {found.selection.split}."]
    lead = verdict.lead
    margin = (
        f"by {lead.points:.2f} points of {lead.metric.upper()}, and noise explains up to {lead.noise:.2f}."
    )
    if not verdict.kept:
        reason = f"beats it {margin}" if lead.noise else "does just the same with fewer members."
        return [serve, f"The no-search choice is {', '.join(verdict.unsearched)}. This one {reason}"]
    if lead.points <= 0:
        return [serve, "It is the no-search choice, and the search found none better."]
    return [serve, f"It is the no-search choice. The best that the search found leads it only {margin}"]


def _comparison(side: Side, single: str) -> list[str]:
    extent = "only routes held out" if side.caveat == ONLY_ROUTES else "not held out"
    status = "held out" if side.held_out else f"{extent}: {side.caveat}"
    lines = [f"On {side.split} ({side.ensemble['episodes']:,.0f} episodes; {status}):"]
    width = max(map(len, _headline(side.ensemble)))
    lines += [
        f"  {key.upper():{width}} {side.ensemble[key]:6.2f} against {side.single[key]:.2f} for {single}: "
        f"{side.gain[key]}"
        for key in _headline(side.ensemble)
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
