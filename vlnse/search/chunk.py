"""Some episodes of like length: as many as the memory budget lets all candidates work on at once."""

import os
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.models.policy import Tensors
from vlnse.search.budget import CACHED_OBSERVATIONS, step_batch
from vlnse.search.runtime import CandidateRuntime, Encoded
from vlnse.search.states import StateStore
from vlnse.search.storage import load_arrays, save_arrays
from vlnse.search.tree import Places, PrefixTree
from vlnse.world.features import ViewFeatures
from vlnse.world.observation import Observation
from vlnse.world.simulator import Pose, observe
from vlnse.world.splits import Split
from vlnse.world.text import Tokenizer


class _Started(NamedTuple):
    memory: Tensors
    states: StateStore
    batch: int


class Chunk:
    """Lives for one round of the search. With `keep`, the next round finds its work in `folder`."""

    def __init__(
        self,
        split: Split,
        features: ViewFeatures,
        runtimes: Sequence[CandidateRuntime],
        folder: Path,
        keep: bool,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.runtimes, self.folder, self.keep = runtimes, folder, keep
        self.tree = PrefixTree(split.episodes, split.graphs, len(runtimes), folder / "tree.safetensors")
        self.encodes, self.steps = [0] * len(runtimes), [0] * len(runtimes)
        self._started: dict[int, _Started] = {}

        @cache
        def tokens(tokenizer: Tokenizer, max_tokens: int) -> list[Ints]:
            return [tokenizer.encode(episode.instruction, max_tokens).ids for episode in split.episodes]

        @lru_cache(CACHED_OBSERVATIONS)
        def seen(scan: str, viewpoint: int, view: int) -> Observation:
            return observe(split.graphs[scan], features, Pose(viewpoint, view))

        self._tokens, self._seen = tokens, seen

    def step(self, depth: int, member: int, nodes: Places) -> tuple[Floats, Places]:
        """One member's scores at these prefixes, and the slots of its next states."""
        tree, runtime = self.tree, self.runtimes[member]
        level = tree.levels[depth]
        episodes, slots = level.episodes[nodes], tree.slots_before(depth, nodes, member)
        choices = level.choices[nodes]
        scores = np.full((len(nodes), tree.width), -np.inf, np.float32)
        with runtime.in_use():
            memory, states, batch = self._started.get(member) or self._start(member)
            # Like numbers of choices share a batch, which spares padding.
            for part in np.array_split(choices.argsort(kind="stable"), -(-len(nodes) // batch)):
                seen = [
                    self._seen(tree.episodes[episode].scan, *pose)
                    for episode, pose in zip(
                        episodes[part].tolist(), level.poses[nodes[part]].tolist(), strict=True
                    )
                ]
                state, history = states.take(slots[part], depth)
                own, following = runtime.step_rows(memory, episodes[part], state, seen)
                if len(bad := np.flatnonzero(np.isfinite(own).sum(1) < choices[part])):
                    raise InputError(
                        f"{runtime.spec.name} gave scores that are not finite in episode "
                        f"{tree.episodes[episodes[part[bad[0]]]].id}. Check the features for very large "
                        "values. If its training diverged, leave it out."
                    )
                scores[part, : own.shape[1]] = own
                slots[part] = states.add(following, state, history)
        self.steps[member] += len(nodes)
        return scores, slots

    def save(self) -> None:
        """The tree names states by slot, so those must reach the disk first."""
        for path in [*self.folder.glob("*.states"), *self.folder.glob("*.history")]:
            with path.open("ab") as file:
                os.fsync(file.fileno())
        self.tree.save()

    def _start(self, member: int) -> _Started:
        runtime, file = self.runtimes[member], self.folder / f"{member}.safetensors"
        if file.exists():
            saved = load_arrays(file)
            encoded = Encoded(saved.get("memory", {}), saved["state"], saved["text"]["lengths"])
        else:
            encoded = runtime.encode(self._tokens(runtime.tokenizer, runtime.spec.max_tokens))
            self.encodes[member] += len(encoded.lengths)
            if self.keep:
                text = {"lengths": encoded.lengths}
                save_arrays(file, {"memory": encoded.memory, "state": encoded.state, "text": text})
        max_moves = max(each.spec.max_moves for each in self.runtimes)
        self._started[member] = started = _Started(
            runtime.project(encoded),
            StateStore(file, encoded.state, runtime.spec.ragged, max_moves),
            step_batch(runtime.token_bytes * int(encoded.lengths.max())),
        )
        return started
