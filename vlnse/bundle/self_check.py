"""Episodes with known scores: export checks its graphs on many, and a bundle keeps one for start-up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.ensemble.engine import Ensemble, Outcome
from vlnse.ensemble.runtime import Named
from vlnse.world.observation import Observation, Part

TOLERANCE = 1e-4
_FIELDS = [field.name for field in fields(Observation) if field.name != "parts"]


@dataclass(frozen=True)
class Script:
    """An episode whose observations do not depend on the decisions."""

    instruction: str
    observations: list[Observation]


class Played(NamedTuple):
    """One step of a script."""

    scores: Floats  # (M, options + 1)
    states: list[Named]  # each member's, after the step; empty unless they were asked for
    outputs: Sequence[Mapping[str, Floats]] = ()  # each member's, if any adds some


def play(ensemble: Ensemble, scripts: Sequence[Script]) -> list[list[Floats]]:
    """Each script's member scores, (M, options + 1) a step."""
    return [[outcome.member_scores for outcome in own] for own in outcomes_of(ensemble, scripts)]


def record(
    ensemble: Ensemble, scripts: Sequence[Script], guide: Sequence[Sequence[Played]] | None = None
) -> list[list[Played]]:
    """With a `guide`, each step begins in the state that the guide had, so that rounding cannot build up.

    Sharp attention magnifies rounding from step to step, even between two batches of plain torch.
    """
    return [
        [
            Played(outcome.member_scores, ensemble.member_states(outcome.state), outcome.member_outputs)
            for outcome in own
        ]
        for own in outcomes_of(ensemble, scripts, guide)
    ]


def outcomes_of(
    ensemble: Ensemble, scripts: Sequence[Script], guide: Sequence[Sequence[Played]] | None = None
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
    """(M,): each member's worst error in a step's scores and outputs, and perhaps in the state it leaves."""
    return played_errors(record(ensemble, scripts, expected), expected, states_too)


def played_errors(
    played: Sequence[Sequence[Played]], expected: Sequence[Sequence[Played]], states_too: bool
) -> Floats:
    found, wanted = list(chain(*played)), list(chain(*expected))
    errors = worst_errors([step.scores for step in found], [step.scores for step in wanted])

    def compare(ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]) -> None:
        for member, arrays in enumerate(theirs):
            pairs = [(ours[member][name], each) for name, each in arrays.items() if each.size]
            rows = (
                [each.reshape(1, -1).astype(np.float32) for each in side] for side in zip(*pairs, strict=True)
            )
            errors[member] = max(errors[member], worst_errors(*rows)[0] if pairs else 0)

    for ours, theirs in zip(found, wanted, strict=True):
        compare(ours.outputs, theirs.outputs)
        compare(ours.states, theirs.states if states_too else ())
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
    for step, (seen, (scores, states, outputs)) in enumerate(zip(script.observations, played, strict=True)):
        own = {name: getattr(seen, name) for name in _FIELDS} | {"scores": scores}
        for name, part in seen.parts.items():
            own |= {f"part/{name}": part.values, f"ids/{name}": np.array(part.ids, str)}
        for group, members in (("state", states), ("output", outputs)):
            for member, named in enumerate(members):
                own |= {f"{group}/{member}/{name}": each for name, each in named.items()}
        arrays |= {f"{step}/{name}": each for name, each in own.items() if each is not None}
    np.savez(path, **arrays)


def load_self_check(path: Path) -> tuple[Script, list[Played]]:
    """A bundle of format version 1 has no ids and no states."""
    with np.load(path) as saved:

        def under(prefix: str) -> Named:
            return {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}

        observations, played = [], []
        for step in range(int(saved["steps"])):
            own = under(f"{step}/")
            values: dict[str, Any] = {name: own.get(name) for name in _FIELDS}
            values["ids"] = list(map(str, own.get("ids", range(len(own["features"])))))
            values |= {name: str(own[name]) for name in ("viewpoint", "attempted") if name in own}
            parts = {
                name: Part(own[f"part/{name}"], ids.tolist()) for name, ids in under(f"{step}/ids/").items()
            }
            observations.append(Observation(**values, parts=parts))
            states, outputs = (
                [under(f"{step}/{group}/{member}/") for member in range(len(own["scores"]))]
                for group in ("state", "output")
            )
            played.append(Played(own["scores"], states if any(states) else [], outputs))
        return Script(str(saved["instruction"]), observations), played
