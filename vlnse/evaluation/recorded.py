"""Calibrating on a server's recordings, given how each episode turned out."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.files import read_text
from vlnse.base.terminal import note
from vlnse.ensemble.engine import Ensemble
from vlnse.evaluation.calibration import Case
from vlnse.recordings.changes import is_same
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.replay import replay, unbundled

_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)
MOST_CHANGED = 0.05  # of the decisions. Export lets int8 change 1% by default


def read_outcomes(path: Path) -> dict[str, bool]:
    """Whether each episode succeeded, from a CSV file with the columns `id` and `success`."""
    text = read_text(path)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.DictReader(io.StringIO(text), delimiter=delimiter, restval="", skipinitialspace=True)
    outcomes: dict[str, bool] = {}
    try:
        rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
        if not {"id", "success"} <= set(rows.fieldnames):
            raise InputError(f"{path} must be CSV whose first line names the columns id,success.")
        for row in rows:
            name, answer = row["id"].strip(), row["success"].strip().lower()
            if not (name and answer):  # a total, or an episode that nobody has judged yet
                continue
            if answer not in _ANSWERS:
                raise InputError(f"{path}, line {rows.line_num}: success is {answer!r}. Write 1 or 0.")
            if outcomes.setdefault(name, _ANSWERS[answer]) != _ANSWERS[answer]:
                raise InputError(f"{path}, line {rows.line_num}: episode {name} both succeeds and fails.")
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}.") from None
    return outcomes


def recorded_cases(ensemble: Ensemble, recordings: Recordings, outcomes: Mapping[str, bool]) -> list[Case]:
    """`ensemble` must be calibrated, if only as UNDECIDED."""
    judged = (each for each in recordings if each.name in outcomes and each.outcome)
    if not outcomes.keys() & set(recordings.ids):
        raise InputError(f"No recorded episode has an outcome. Their ids look like {recordings.ids[0]}.")
    cases, changed = [], 0
    for each in replay(unbundled(ensemble), judged, len(outcomes)):
        steps = each.episode.steps
        if not each.refusal:
            decisions = (outcome.decide(each.max_moves) for outcome in each.outcomes)
            changed += sum(not is_same(steps[:number], new) for number, new in enumerate(decisions, 1))
            # Episodes with one instruction tend to fail together.
            group = " ".join(each.episode.start.instruction.casefold().split())
            evidence = [outcome.evidence() for outcome in each.outcomes]
            cases.append(Case(evidence, outcomes[each.episode.name], group).under_limit(each.max_moves))
    if unused := len(outcomes) - len(cases):
        note(f"Outcomes left out, as their episodes were not recorded or cannot be replayed: {unused:,}.")
    if changed > MOST_CHANGED * (total := sum(len(case.evidence) for case in cases)):
        raise InputError(
            f"This ensemble would have decided otherwise at {changed:,} of the {total:,} steps, so the "
            "outcomes are not its own. Calibrate the ensemble that was served when they were recorded."
        )
    return cases
