"""Some episodes of like length: as many as the memory budget lets all contenders work on at once."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.ensemble.runtime import Handle, Runtime
from vlnse.search.budget import step_batch
from vlnse.search.contenders import ContenderBackend
from vlnse.search.storage import load_arrays, save_arrays, seal, sealed_files
from vlnse.search.stores import ChunkMemory, PrefixStates
from vlnse.search.tree import Places, PrefixTree
from vlnse.world.features import ViewFeatures
from vlnse.world.objects import OBJECT_SCORES, OBJECTS
from vlnse.world.splits import Split
from vlnse.world.text import Tokenizer


class _Started(NamedTuple):
    runtime: Runtime
    tokens: list[int]  # by episode
    batch: int


class Chunk:
    """Lives for one round of the search. With `keep`, the next round finds its work in `folder`."""

    def __init__(
        self,
        split: Split,
        features: ViewFeatures,
        backends: Sequence[ContenderBackend],
        folder: Path,
        keep: bool,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.backends, self.folder, self.keep, self._seal = backends, folder, keep, folder / "seal.json"
        for path in set(filter(Path.is_file, folder.iterdir())) - sealed_files(self._seal) - {self._seal}:
            path.unlink()
        first = backends[0].spec.kind.first_space
        self.tree = PrefixTree(split, features, first, len(backends), folder / "tree.safetensors")
        self.encodes, self.steps = [0] * len(backends), [0] * len(backends)
        self._started: dict[int, _Started] = {}

        @cache
        def tokens(tokenizer: Tokenizer, max_tokens: int, closed: bool) -> list[Ints]:
            return [
                tokenizer.encode(episode.instruction, max_tokens, closed).ids for episode in split.episodes
            ]

        self._tokens = tokens

    def step(self, depth: int, member: int, nodes: Places) -> tuple[Floats, Floats, Places]:
        """One member's scores at these prefixes, those for their objects, and its next states' tickets."""
        tree, backend = self.tree, self.backends[member]
        level, spec = tree.levels[depth], backend.spec
        episodes, tickets = level.episodes[nodes], tree.tickets_before(depth, nodes, member)
        choices = level.choices[nodes]
        scores = np.full((len(nodes), level.width), -np.inf, np.float32)
        objects = np.full((len(nodes), 0), -np.inf, np.float32)
        with backend.in_use():
            runtime, tokens, batch = self._started.get(member) or self._start(member)
            # Like numbers of choices share a batch, which spares padding.
            for part in np.array_split(choices.argsort(kind="stable"), -(-len(nodes) // batch)):
                spaces = [tree.space(depth, node) for node in nodes[part].tolist()]
                pairs = zip(episodes[part].tolist(), tickets[part].tolist(), strict=True)
                handles = [Handle(episode, ticket, tokens[episode]) for episode, ticket in pairs]
                stepped = runtime.step(handles, spaces, seen := spec.pack(spaces))
                following, [own] = stepped.handles, stepped.scores
                if len(bad := np.flatnonzero(np.isfinite(own).sum(1) < choices[part])):
                    raise InputError(
                        f"{spec.name} gave scores that are not finite in episode "
                        f"{tree.episodes[episodes[part[bad[0]]]].id}. Check the features for very large "
                        "values. If its training diverged, leave it out."
                    )
                scores[part, : own.shape[1]], tickets[part] = own, [handle.state for handle in following]
                if OBJECT_SCORES in spec.outputs:
                    [with_blank] = stepped.outputs[OBJECT_SCORES]
                    own = np.where(seen.parts[OBJECTS].mask, with_blank, -np.inf)[:, 1:]
                    wider = max(0, own.shape[1] - objects.shape[1])
                    objects = np.pad(objects, [(0, 0), (0, wider)], constant_values=-np.inf)
                    objects[part, : own.shape[1]] = own
        self.steps[member] += len(nodes)
        return scores, objects, tickets

    def save(self) -> None:
        self.tree.save()
        seal(list(filter(Path.is_file, self.folder.iterdir())), self._seal)

    def _start(self, member: int) -> _Started:
        backend, file = self.backends[member], self.folder / f"{member}.safetensors"
        spec = backend.spec
        instructions = self._tokens(backend.tokenizer, spec.max_tokens, spec.closes_cut_text)
        tokens = [len(each) for each in instructions]
        if file.exists():
            saved = load_arrays(file)
            memory, state = saved.get("memory", {}), saved["state"]
        else:
            memory, state = backend.encode_all(instructions)
            self.encodes[member] += len(tokens)
            if self.keep:
                save_arrays(file, {"memory": memory, "state": state})
        runtime = Runtime(backend, ChunkMemory(), PrefixStates(file, state, spec.ragged))
        runtime.memories.keep(backend.project(memory, tokens), {"tokens": tokens})
        batch = step_batch(
            backend.token_bytes * max(tokens) * spec.kind.step_cost, backend.device.type != "cpu"
        )
        self._started[member] = started = _Started(runtime, tokens, batch)
        return started
