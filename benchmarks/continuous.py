"""ETPNav's step from pictures: one member and all, in fp32 and int8, beside plain torch, in turns.

Ours goes through gRPC, with the client's work. Plain torch runs one member in process, from arrays:
transformers' CLIP and the depth encoder on all twelve views at once, the predictor, and our planner.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.rows import show
from benchmarks.servers import serving
from vlnse.base.machine import reuse_freed_memory
from vlnse.ensemble.action_space import GhostActionSpace
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.frozen import Senses, load_senses
from vlnse.members.loading import load_members
from vlnse.members.member import Member
from vlnse.models.policy import as_tensors
from vlnse.pictures.depth import FARTHEST, pick_waypoints, sample_depths
from vlnse.world import observation as engine
from vlnse_client import Client, Observation
from vlnse_export.bundling import Options, export_members
from vlnse_export.made_up_views import made_up_views

INSTRUCTION = "Walk past the sofa, turn left at the stairs, go down the hall and stop by the second door."
STEPS = 8
Stepper = Callable[[Observation], Any]  # gives the ghosts' positions, and the scores


def plain_episode(member: Member, senses: Senses) -> Stepper:
    policy, space = member.policy, GhostActionSpace()
    with torch.inference_mode():
        memory, state = policy.start(
            as_tensors(engine.pack_text([member.tokenizer.encode(INSTRUCTION, 80).ids]))
        )

    def step(seen: Any) -> Any:
        nonlocal space, state
        depths, heat = senses.depth.sense(seen.depths / FARTHEST)
        ring = engine.Part(np.hstack([senses.colour.encode(np.stack(seen.ring)), depths]))
        turns, metres = np.array([(each.heading, each.metres) for each in pick_waypoints(heat)]).T
        offsets = metres[:, None] * np.column_stack([np.sin(turns), np.cos(turns), 0 * turns])
        positions = seen.position + np.vstack([np.zeros(3), offsets])
        own = engine.Observation(
            0.0, 0.0, [""] * len(turns), depths[:0], turns, 0 * turns, positions=positions
        )
        space = space.after(replace(own, parts={engine.RING_FEATURES: ring}, attempted=seen.attempted))
        with torch.inference_mode():
            scores, state, *_ = policy.step(memory, state, as_tensors(policy.pack_batch([space])))
        return {each.id: each.position for each in space.map.ghosts}, scores[0].numpy()

    return step


def main(ensemble: Path, episodes: int = 3, keep: Path | None = None) -> None:
    """ENSEMBLE lists full-size members and their predictor. Bundles in `keep` are used again."""
    reuse_freed_memory()
    file = read_ensemble_file(ensemble)
    members = load_members(file.members)
    senses = load_senses(members, file.waypoints)
    assert senses
    times, answers = defaultdict[str, list[float]](list), defaultdict[str, list[Any]](list)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        clients = {}
        for precision in ("fp32", "int8"):
            for team in (members[:1], members):
                if not (bundle := (keep or Path(scratch)) / f"{precision}-{len(team)}").exists():
                    options = Options(precision, min_agreement=0)  # seeded members' decisions are near ties
                    export_members(team, "sum", bundle, {}, options, waypoints=file.waypoints)
                clients[bundle.name] = stack.enter_context(
                    Client(stack.enter_context(serving(bundle)).address)
                )

        def served(client: Client) -> Stepper:
            episode = stack.enter_context(client.episode(INSTRUCTION))

            def step(seen: Observation) -> Any:
                decision = episode.step(seen)
                return dict(zip(decision.options, decision.option_positions, strict=True)), decision.scores

            return step

        for number in range(episodes):
            ways = {"plain": plain_episode(members[0], senses)} | {k: served(c) for k, c in clients.items()}
            position, attempted = (0.0, 0.0, 0.0), ""
            for seed in range(number * STEPS, (number + 1) * STEPS):
                ring = [np.asarray(each.resize((224, 224))) for each in made_up_views(12, seed)]
                depths = FARTHEST * sample_depths(seed)
                seen = Observation(
                    0.0, 0.0, [], position=position, ring=ring, depths=depths, attempted=attempted
                )
                for name, step in ways.items():
                    began = time.perf_counter()
                    answers[name].append(step(seen))
                    times[name].append(1000 * (time.perf_counter() - began))
                attempted, position = [*answers["plain"][-1][0].items()][-1]

    for name, own in times.items():
        is_one_member = name == "plain" or name.endswith("-1")
        exact = answers["plain" if is_one_member else f"fp32-{len(members)}"]
        pairs = list(zip(answers[name], exact, strict=True))
        show(
            {
                "form": name,
                "step_ms": median(own),
                "times_quicker_than_plain": median(times["plain"]) / median(own),
                "times_one_member": median(own) / median(times.get(f"{name[:4]}-1", own)),
                "steps": len(own),
                "with_other_waypoints": sum(not _same_places(ours[0], theirs[0]) for ours, theirs in pairs),
                "with_another_choice": sum(
                    int(ours[1].argmax() != theirs[1].argmax()) for ours, theirs in pairs
                ),
            }
        )


def _same_places(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return ours.keys() == theirs.keys() and np.allclose([*ours.values()], [*theirs.values()])
