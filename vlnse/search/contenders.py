"""The members that a search may choose, ready to run within its memory budget."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.base.files import key_of, sha256
from vlnse.base.terminal import note
from vlnse.bundle.stacking import STACKING_DEVICES
from vlnse.ensemble.runtime import Named, Runtime
from vlnse.evaluation.local import CPU_BATCHES
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member, member_names, shared_features
from vlnse.members.member import Member
from vlnse.models.policy import as_tensors
from vlnse.runtimes.host_store import HostStore
from vlnse.runtimes.torch_backend import TorchBackend
from vlnse.search.parking import ParkedWeights
from vlnse.search.stacks import SharedStack
from vlnse.world.annotations import NEEDS_HABITAT
from vlnse.world.observation import TextBatch, packing_of
from vlnse.world.text import Tokenizer


def weight_bytes(member: Member) -> int:
    return sum(parameter.nbytes for parameter in member.policy.parameters())


class ContenderBackend(TorchBackend):
    """Its `start` leaves out `Policy.project`, so that the memory is small enough to keep on disk.

    Its methods must be called within `in_use`, by one thread at a time.
    """

    def __init__(
        self,
        member: Member,
        device: torch.device,
        park_in: Path | None = None,
        stack: SharedStack | None = None,
    ):
        super().__init__(member, device)
        self.stack = stack
        self.on_host = True  # what it gives goes to disk
        self.tokenizer, self.weight_bytes = member.tokenizer, weight_bytes(member)
        self.parked = ParkedWeights(self.policy.cpu(), park_in) if park_in else None
        if self.parked:
            for buffer in self.policy.buffers():
                buffer.data = buffer.to(device)
        with self.in_use():
            probe = self.project(self.encode_all([np.zeros(3, np.int64)])[0], [3])
        self.token_bytes = sum(tensor.nbytes for tensor in probe.values()) // 3  # of an episode's memory

    def in_use(self) -> AbstractContextManager[None]:
        return self.parked.in_use(self.device) if self.parked else nullcontext()

    def start(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        with self.inference():
            memory, state = self.policy.encode(as_tensors(text, self.device))
        return self.results(memory), self.results(state)

    def step(self, memory: Named, state: Named, seen: Any) -> tuple[Floats, Floats, Named, Named]:
        return (
            self.stack.step(self.policy, memory, state, seen)
            if self.stack
            else super().step(memory, state, seen)
        )

    def encode_all(self, instructions: Sequence[Ints]) -> tuple[Named, Named]:
        """Memory and first state, as one padded batch."""
        store, count = HostStore(self.spec.ragged), max(1, CPU_BATCHES.tokens // max(map(len, instructions)))
        batches = (instructions[first : first + count] for first in range(0, len(instructions), count))
        handles = [handle for batch in batches for handle in Runtime(self, store, store).start(batch)]
        return store.gather([each.memory for each in handles]), store.gather([each.state for each in handles])

    def project(self, memory: Named, lengths: Sequence[int]) -> Named:
        with self.inference():
            return self.policy.project(self.tensors(memory), as_tensors(packing_of(lengths), self.device))


class Contenders:
    """Its lists are by a contender's place. Those past `room` bytes of weights are parked in `folder`."""

    def __init__(self, entries: Sequence[MemberEntry], device: torch.device, room: float, folder: Path):
        self.device, self.folder, self._room = device, folder, room
        self.entries: list[MemberEntry] = []
        self.members: list[Member] = []  # their weights belong to the backends
        self.backends: list[ContenderBackend] = []
        self.averages: dict[int, tuple[int, ...]] = {}  # the places that the search averaged into each
        self._stacks: dict[object, SharedStack] = {}
        self._tokenizers: dict[str, Tokenizer] = {}

        assumed: dict[tuple[str, ...], list[str]] = {}
        for entry, name in zip(entries, member_names(entries), strict=True):
            if (member := load_member(entry, name)).features.needs_depths:
                raise InputError(NEEDS_HABITAT)
            self.add(entry, member)
            if member.assumptions:
                assumed.setdefault(member.assumptions, []).append(name)
        for assumptions, own in assumed.items():
            note(f"{', '.join(own)}: assumed {', '.join(assumptions)}")
        self.features = shared_features([(member.name, member.features) for member in self.members])
        self.key = key_of(  # of all that decides the contenders' scores, and not of where their files are
            [
                (
                    entry.sha256,
                    each.policy.arch,
                    each.policy.config.model_dump_json(),
                    each.tokenizer.definition,
                )
                for entry, each in zip(entries, self.members, strict=True)
            ]
        )

    def add(self, entry: MemberEntry, member: Member) -> int:
        """Gives its place."""
        # Members of one run share a tokenizer, and so the work of tokenizing.
        tokenizer = self._tokenizers.setdefault(member.tokenizer.definition, member.tokenizer)
        member = replace(member, tokenizer=tokenizer)
        self._room -= weight_bytes(member)
        shape = member.stacking_shape if self.device.type in STACKING_DEVICES else None
        if shape and shape not in self._stacks:
            self._stacks[shape] = SharedStack(member, self.device)
        park_in = self.folder if self._room < 0 else None
        backend = ContenderBackend(member, self.device, park_in, self._stacks.get(shape))
        self.entries.append(entry)
        self.members.append(replace(member, policy=backend.policy))
        self.backends.append(backend)
        return len(self.entries) - 1

    def names(self, places: Iterable[int]) -> list[str]:
        return [self.members[place].name for place in places]

    def check_unchanged(self, places: Iterable[int]) -> None:
        for entry in (self.entries[place] for place in places):
            if sha256(Path(entry.path)) != entry.sha256:
                raise InputError(
                    f"{entry.path} changed during the search; training may have overwritten it. "
                    "Search copies of the files, or wait for training to end."
                )
