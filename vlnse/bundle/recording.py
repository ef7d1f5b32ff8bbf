"""Episodes with known scores: export checks its graphs on many, and a bundle keeps one for start-up."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.ensemble.engine import Ensemble
from vlnse.world.observation import Observation

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Script:
    """An episode whose observations do not depend on the decisions."""

    instruction: str
    observations: list[Observation]


def play(ensemble: Ensemble, scripts: Sequence[Script]) -> list[list[Floats]]:
    """Each script's member scores, (M, C + 1) a step. Episode i joins at step i, as on a server."""
    states = ensemble.start([ensemble.tokenize(script.instruction, truncate=True) for script in scripts])
    scores: list[list[Floats]] = [[] for _ in scripts]
    for now in range(max(row + len(script.observations) for row, script in enumerate(scripts))):
        live = [row for row, script in enumerate(scripts) if 0 <= now - row < len(script.observations)]
        seen = [scripts[row].observations[now - row] for row in live]
        for row, outcome in zip(live, ensemble.step([states[row] for row in live], seen), strict=True):
            states[row] = outcome.state
            scores[row].append(outcome.member_scores)
    return scores


def worst_errors(found: Sequence[Floats], expected: Sequence[Floats]) -> Floats:
    """(M,), to compare with TOLERANCE; infinite where a score is not finite.

    Where a step's scores pass 10, its error is taken in proportion: float32 has only seven digits.
    """
    errors = [
        np.abs(ours - theirs).max(1) / np.maximum(1, np.abs(theirs).max(1) / 10)
        for ours, theirs in zip(found, expected, strict=True)
    ]
    worst: Floats = np.nan_to_num(np.max(errors, 0), nan=np.inf, posinf=np.inf)
    return worst


def save_recording(path: Path, script: Script, scores: Sequence[Floats]) -> None:
    arrays = {"instruction": np.array(script.instruction), "steps": np.array(len(scores))}
    for step, (seen, expected) in enumerate(zip(script.observations, scores, strict=True)):
        arrays[f"{step}/scores"] = expected
        parts = {field.name: getattr(seen, field.name) for field in fields(seen)}
        arrays |= {f"{step}/{name}": part for name, part in parts.items() if part is not None}
    np.savez(path, allow_pickle=False, **arrays)


def load_recording(path: Path) -> tuple[Script, list[Floats]]:
    with np.load(path) as saved:
        steps = range(int(saved["steps"]))
        observations = [
            Observation(**{field.name: saved.get(f"{step}/{field.name}") for field in fields(Observation)})
            for step in steps
        ]
        return Script(str(saved["instruction"]), observations), [saved[f"{step}/scores"] for step in steps]
