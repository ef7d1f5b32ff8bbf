"""Episodes with known scores: export checks its graphs on many, and a bundle keeps one for start-up."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.ensemble.engine import Ensemble, Outcome
from vlnse.ensemble.runtime import Named
from vlnse.world.observation import Observation

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Script:
    """An episode whose observations do not depend on the decisions."""

    instruction: str
    observations: list[Observation]


class Played(NamedTuple):
    """One step of a script."""

    scores: Floats  # (M, options + 1)
    states: list[Named]  # each member's, after the step; empty unless they were asked for


def play(ensemble: Ensemble, scripts: Sequence[Script]) -> list[list[Floats]]:
    """Each script's member scores, (M, options + 1) a step."""
    return [[outcome.member_scores for outcome in own] for own in _outcomes(ensemble, scripts, None)]


def record(
    ensemble: Ensemble, scripts: Sequence[Script], guide: Sequence[Sequence[Played]] | None = None
) -> list[list[Played]]:
    """With a `guide`, each step begins in the state that the guide had, so that rounding cannot build up.

    Sharp attention magnifies rounding from step to step, even between two batches of plain torch.
    """
    return [
        [Played(outcome.member_scores, ensemble.member_states(outcome.state)) for outcome in own]
        for own in _outcomes(ensemble, scripts, guide)
    ]


def _outcomes(
    ensemble: Ensemble, scripts: Sequence[Script], guide: Sequence[Sequence[Played]] | None
) -> list[list[Outcome]]:
    """Episode i joins at step i, as on a server."""
    states = ensemble.start([ensemble.tokenize(script.instruction, truncate=True) for script in scripts])
    outcomes: list[list[Outcome]] = [[] for _ in scripts]
    for now in range(max(row + len(script.observations) for row, script in enumerate(scripts))):
        live = [row for row, script in enumerate(scripts) if 0 <= now - row < len(script.observations)]
        seen = [scripts[row].observations[now - row] for row in live]
        for row, outcome in zip(live, ensemble.step([states[row] for row in live], seen), strict=True):
            outcomes[row].append(outcome)
            given = guide[row][now - row].states if guide else None
            states[row] = ensemble.with_member_states(outcome.state, given) if given else outcome.state
    return outcomes


def step_errors(
    ensemble: Ensemble, scripts: Sequence[Script], expected: Sequence[Sequence[Played]], states_too: bool
) -> Floats:
    """(M,): each member's worst error in a step's scores, and perhaps in the state that the step leaves."""
    found, wanted = (list(chain(*each)) for each in (record(ensemble, scripts, expected), expected))
    errors = worst_errors([step.scores for step in found], [step.scores for step in wanted])
    for ours, theirs in zip(found, wanted, strict=True) if states_too else ():
        for member, state in enumerate(theirs.states):
            pairs = [(ours.states[member][name], each) for name, each in state.items() if each.size]
            rows = (
                [each.reshape(1, -1).astype(np.float32) for each in side] for side in zip(*pairs, strict=True)
            )
            errors[member] = max(errors[member], worst_errors(*rows)[0] if pairs else 0)
    return errors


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


def save_self_check(path: Path, script: Script, played: Sequence[Played]) -> None:
    arrays: dict[str, Any] = {"instruction": script.instruction, "steps": len(played)}
    for step, (seen, (scores, states)) in enumerate(zip(script.observations, played, strict=True)):
        parts = {field.name: getattr(seen, field.name) for field in fields(seen)} | {"scores": scores}
        parts |= {
            f"state/{member}/{name}": each for member, own in enumerate(states) for name, each in own.items()
        }
        arrays |= {f"{step}/{name}": part for name, part in parts.items() if part is not None}
    np.savez(path, **arrays)


def load_self_check(path: Path) -> tuple[Script, list[Played]]:
    """A bundle of format version 1 has no ids and no states."""
    with np.load(path) as saved:

        def under(prefix: str) -> Named:
            return {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}

        observations, played = [], []
        for step in range(int(saved["steps"])):
            parts = under(f"{step}/")
            values: dict[str, Any] = {field.name: parts.get(field.name) for field in fields(Observation)}
            values["ids"] = list(map(str, parts.get("ids", range(len(parts["features"])))))
            values["viewpoint"] = str(parts["viewpoint"]) if "viewpoint" in parts else None
            observations.append(Observation(**values))
            states = [under(f"{step}/state/{member}/") for member in range(len(parts["scores"]))]
            played.append(Played(parts["scores"], states if any(states) else []))
        return Script(str(saved["instruction"]), observations), played
