"""What `vlnse site try` prints."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vlnse.commissioning.trial import Outcome, Run
from vlnse.understanding.places import Thresholds

_OUTCOMES: tuple[Outcome, ...] = ("right", "asked", "wrong")
_SHOWN = 20  # sentences


def as_values(runs: Sequence[Run], thresholds: Thresholds) -> dict[str, Any]:
    kinds = dict.fromkeys(each.case.kind for each in runs)
    return {
        "all": _totals(runs),
        "kinds": {kind: _totals([each for each in runs if each.case.kind == kind]) for kind in kinds},
        "thresholds": thresholds.model_dump(),
        "runs": [
            {
                "kind": case.kind,
                "text": case.text,
                "start": [case.start.x, case.start.y, round(math.degrees(case.start.yaw), 6)],
                "outcome": outcome,
                "table": by_table,
                "understood": answer.kind,
                "why": answer.why,
                "errands": [{"label": each.label, "chance": each.chance} for each in answer.errands],
                "offered": offered,
            }
            for case, answer, outcome, by_table, offered in runs
        ],
    }


def as_text(runs: Sequence[Run], thresholds: Thresholds) -> str:
    values, lines = as_values(runs, thresholds), []
    for outcome in ("wrong", "asked"):
        whys = {each.case.text: each.answer.why for each in runs if each.outcome == outcome}
        lines += [f"{outcome.capitalize()}: {text!r}\n  {why}" for text, why in list(whys.items())[:_SHOWN]]
        lines += [f"... and {len(whys) - _SHOWN} more, which --json lists."] * (len(whys) > _SHOWN)
    rows = [*(values["kinds"].items() if len(values["kinds"]) > 1 else ()), ("all", values["all"])]
    width, heads = max(len(name) for name, _ in rows), "".join(f"{each:>7}" for each in _OUTCOMES)
    lines += [
        "",
        f"{'':{width + 7}}{'vlnse':>21}   {'a table of names':>21}",
        f"{'':{width}}   runs{heads}   {heads}",
    ]
    for name, sums in rows:
        ours, table = ("".join(f"{part[each]:7}" for each in _OUTCOMES) for part in (sums, sums["table"]))
        lines.append(f"{name:{width}}{sums['runs']:7}{ours}   {table}")
    if asked := values["all"]["asked"]:
        lines.append(
            f"\nWhere it asked, the goal was among its choices in {values['all']['offered']} of {asked} runs."
        )
    lines.append(f"Thresholds: {', '.join(f'{kind} {least:g}' for kind, least in thresholds)}.")
    return "\n".join(lines).lstrip()


def _totals(runs: Sequence[Run]) -> dict[str, Any]:
    ours, table = Counter(each.outcome for each in runs), Counter(each.by_table for each in runs)
    return {
        "runs": len(runs),
        **{name: ours[name] for name in _OUTCOMES},
        "offered": sum(each.offered for each in runs if each.outcome == "asked"),
        "table": {name: table[name] for name in _OUTCOMES},
    }
