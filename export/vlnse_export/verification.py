"""What exported graphs must show before they become a bundle."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.precisions import Precision
from vlnse.base.terminal import progress
from vlnse.bundle.agreement import Voted, agreement_of, agreement_on_scripts
from vlnse.bundle.loading import open_graphs
from vlnse.bundle.manifest import SELF_CHECK
from vlnse.bundle.scripts import typical_scripts, varied_scripts
from vlnse.bundle.self_check import (
    TOLERANCE,
    Script,
    played_errors,
    record,
    save_self_check,
    step_errors,
)
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.vote import vote
from vlnse_export.trial import Trial


def verify(
    draft: Path, reference: Ensemble, precision: Precision, min_agreement: float, trial: Trial | None
) -> dict[str, JsonValue]:
    """Also records the episode that loading replays. Returns what the manifest should say."""
    # A CPU computes fp16 layers in fp32, so a GPU is the better judge where there is one.
    exported = open_graphs(draft, reference.spec, "auto" if precision == "fp16" else "cpu")
    scripts = varied_scripts(reference.spec)
    recorded = record(reference, scripts)
    errors = step_errors(exported, scripts, recorded, states_too=precision == "fp32")

    def refuse_past(limit: float, errors: Floats, fault: str) -> None:
        if errors.max() >= limit:
            name = reference.spec.members[errors.argmax()].name
            raise InputError(
                f"The exported {name} {fault} by {errors.max():.2g} in {precision}, which is too much. "
                "No bundle was written."
            )

    refuse_past(TOLERANCE if precision == "fp32" else np.inf, errors, "differs from torch")
    if precision == "int8":
        changes = _changes_with_batch(exported, scripts)
        if changes.any():  # rounding magnifies a last bit only now and then, so give it more chances
            changes = np.maximum(changes, _changes_with_batch(exported, typical_scripts(reference.spec)))
        refuse_past(TOLERANCE, changes, "changes with its batch")
    save_self_check(draft / SELF_CHECK, scripts[0], recorded[0])

    if trial:
        agreement = trial.agreement(exported, reference)
    elif precision == "fp32":  # scores that are equal leave little to measure
        found, expected = (
            [Voted(vote(step.scores, reference.spec.vote)) for step in chain(*own)]
            for own in (record(exported, scripts, recorded), recorded)
        )
        agreement = agreement_of(exported, found, expected)
    else:
        with progress("Comparing decisions", len(scripts := typical_scripts(reference.spec))) as advance:
            agreement = agreement_on_scripts(exported, reference, scripts, advance)
    hint = (
        ""
        if trial
        else " Real episodes are a fairer test: give --recordings, or --data, --features and --split."
    )
    agreement.require(min_agreement, f"No bundle was written.{hint}")
    return {"largest_error": float(errors.max()), "agreement": agreement.model_dump()}


def _changes_with_batch(exported: Ensemble, scripts: Sequence[Script]) -> Floats:
    alone = [record(exported, [script])[0] for script in scripts]
    return played_errors(record(exported, scripts), alone, states_too=False)
