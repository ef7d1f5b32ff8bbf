"""Members of one shape as one model on a GPU: their weights are stacked, so each product serves all K."""

from collections import defaultdict
from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from vlnse.base.arrays import Floats
from vlnse.ensemble.engine import Ensemble, Seat
from vlnse.ensemble.runtime import Named, Runtime
from vlnse.ensemble.spec import Vote
from vlnse.members.loading import ensemble_spec
from vlnse.members.member import Member, empty_policy
from vlnse.models.policy import Policy, Tensors, as_tensors
from vlnse.runtimes import buckets
from vlnse.runtimes.cuda_graphs import Replays
from vlnse.runtimes.device_store import PagedRuntime
from vlnse.runtimes.torch_backend import TorchRuntime
from vlnse.world.observation import ObservationBatch, TextBatch, pack_text

_TURN = Lock()  # for all runtimes, since a process can record only one CUDA graph at a time


class StackedRuntime(PagedRuntime):
    """Its scores have the members as their first axis."""

    def __init__(self, members: Sequence[Member], device: torch.device, half: bool):
        super().__init__(members[0].spec, _TURN)
        self.provider, self.replays = f"torch {device.type}, stacked", Replays(device)
        self._device, self._half = device, half
        first = members[0].policy
        self._methods = _Methods(empty_policy(type(first), first.config).to("meta").eval())
        self._weights = _stack_weights([member.policy for member in members], device, half)

        # A first run shows each tensor's shape and type, which must be known before a graph is recorded.
        with torch.no_grad():
            memory, state = self._each_member(
                "start", [], as_tensors(pack_text([np.ones(2, np.int64)]), device)
            )
        self._memory_names, self._state_names = list(memory), list(state)
        self._shapes = {name: list(tensor.shape[1:]) for name, tensor in (memory | state).items()}
        self._tables = {  # (K, rows, ...)
            name: tensor.new_zeros(
                (len(members), 0, *tensor.shape[1 + self.numbered_axes(name) :]),
                # A first state may come out in half precision, and later ones must not be cut to it.
                dtype=torch.float32 if name in state and tensor.is_floating_point() else tensor.dtype,
            )
            for name, tensor in (memory | state).items()
        }

    @torch.no_grad()
    def _encode(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        text = buckets.pad_text(text)
        count, tokens = text.slots.shape
        memory, state = (
            self._take(names, count, tokens, 0) for names in (self._memory_names, self._state_names)
        )
        self.replays(self._start_all, text._asdict(), memory | state)
        return memory, state

    @torch.no_grad()
    def _step(
        self, memory: Named, state: Named, batch: ObservationBatch[np.ndarray]
    ) -> tuple[Floats, Floats, Named]:
        seen, rows = buckets.pad_observations(batch), memory | state
        longest = {ragged.length: rows[name].shape[ragged.axis] for name, ragged in self.spec.ragged.items()}
        count = len(seen.pose)
        tokens = buckets.bucket(longest.get("tokens", 0), buckets.TOKENS)
        steps = buckets.bucket(longest.get("steps", 0), buckets.STEPS)
        rows = {
            name: buckets.padded(own, self._shape(name, count, tokens, steps)) for name, own in rows.items()
        }
        following = self._take(self._state_names, count, tokens, steps + 1)
        scores, word_scores = self.replays(self._step_all, seen._asdict(), rows, following)
        real, width = batch.mask.shape
        return scores[:, :real, :width], word_scores[:, :real], following

    def _start_all(self, text: Tensors, into: Tensors) -> Sequence[Tensor]:
        memory, state = self._each_member("start", [], TextBatch(**text))
        self._write(memory | state, into)
        return []

    def _step_all(self, seen: Tensors, rows: Tensors, into: Tensors) -> Sequence[Tensor]:
        own = [self._read(names, rows) for names in (self._memory_names, self._state_names)]
        step = self._each_member("step", own, ObservationBatch(**seen))
        self._write(step.state, into)
        return step.scores.float(), step.word_scores.float()

    def _each_member(self, method: str, own: list[Tensors], shared: object) -> Any:
        def one(weights: Tensors, own: list[Tensors]) -> Any:
            return functional_call(self._methods, weights, (method, *own, shared))

        with torch.autocast(self._device.type, torch.float16, self._half, cache_enabled=False):
            return vmap(one)(self._weights, own)

    def _read(self, names: Sequence[str], rows: Tensors) -> Tensors:
        return {
            name: self._tables[name].index_select(1, rows[name].flatten()).unflatten(1, rows[name].shape)
            for name in names
        }

    def _write(self, values: Tensors, rows: Tensors) -> None:
        for name, value in values.items():
            table = self._tables[name]
            table.index_copy_(1, rows[name].flatten(), value.flatten(1, rows[name].ndim).to(table.dtype))

    def _shape(self, name: str, count: int, tokens: int, steps: int) -> list[int]:
        """Of a tensor's row numbers."""
        shape = [count, *self._shapes[name][1 : self.numbered_axes(name)]]
        if ragged := self.spec.ragged.get(name):
            shape[-1] = tokens if ragged.length == "tokens" else steps
        return shape

    def _take(self, names: Sequence[str], count: int, tokens: int, steps: int) -> Named:
        rows = {name: self.pages[name].take(self._shape(name, count, tokens, steps)) for name in names}
        for name in names:
            table = self._tables[name]
            if more := self.pages[name].capacity - table.shape[1]:
                self.replays.forget()
                self._tables[name] = torch.cat(
                    [table, table.new_zeros((len(table), more, *table.shape[2:]))], 1
                )
        return rows


class _Methods(nn.Module):
    """`functional_call` calls only `forward`."""

    def __init__(self, policy: Policy):
        super().__init__()
        self.policy = policy

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.policy, method)(*arguments)


def _stack_weights(policies: Sequence[Policy], device: torch.device, half: bool) -> Tensors:
    each, stacked = [policy.state_dict() for policy in policies], {}
    for name in each[0]:
        layer = policies[0].get_submodule(name.rpartition(".")[0])
        # vmap looks up all members' embeddings in one table of joined rows, and would copy it into that form.
        axis = int(isinstance(layer, nn.Embedding))
        weight = torch.stack([weights[name].to(device) for weights in each], axis).movedim(axis, 0)
        stacked[f"policy.{name}"] = weight.half() if half and isinstance(layer, nn.Linear) else weight
    return stacked


def stacked_ensemble(
    members: Sequence[Member], vote: Vote, device: torch.device, half: bool = False
) -> Ensemble:
    """Members that cannot be stacked run by themselves, in fp32."""
    spec = ensemble_spec(members, vote)
    groups: dict[object, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        policy = member.policy
        shape = policy.arch, policy.config.model_dump_json(exclude={"max_moves"}), member.tokenizer.definition
        groups[shape if policy.stackable else index].append(index)

    runtimes: list[Runtime] = []
    seats: dict[int, Seat] = {}
    for indexes in groups.values():
        group = [members[index] for index in indexes]
        stacks = group[0].policy.stackable
        seats |= {index: Seat(len(runtimes), place if stacks else ...) for place, index in enumerate(indexes)}
        runtimes.append(StackedRuntime(group, device, half) if stacks else TorchRuntime(group[0], device))
    return Ensemble(
        spec, runtimes, [member.tokenizer for member in members], [seats[i] for i in sorted(seats)]
    )
