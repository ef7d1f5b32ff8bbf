"""Members of one shape as one model on a GPU: their weights are stacked, so each product serves all K."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from vlnse.base.arrays import Floats, Ints
from vlnse.ensemble import buckets
from vlnse.ensemble.parts import pad_parts
from vlnse.ensemble.runtime import Backend, Named
from vlnse.members.member import Member, empty_policy
from vlnse.models.policy import Policy, Tensors
from vlnse.runtimes.cuda_graphs import CudaGraphs, Gathered
from vlnse.runtimes.device_store import numbered_axes
from vlnse.runtimes.torch_backend import TorchTables, upload
from vlnse.world.observation import TextBatch, arrays_of, with_arrays


class Rows(NamedTuple):
    """A batch that is still in its store's table."""

    table: Tensor
    numbers: Ints

    def read(self) -> Tensor:
        return TorchTables().read([self.table], [self.numbers])[0]


class StackedTables(TorchTables):
    """They leave the gathering to the backend, which gathers straight into its graphs' inputs."""

    def read(self, tables: Sequence[Tensor], rows: Sequence[Ints]) -> Sequence[Any]:
        return list(map(Rows, tables, rows))


class StackedBackend(Backend):
    """Outside it, the members' axis follows the numbered axes, so that one row of a store has all K."""

    def __init__(self, members: Sequence[Member], device: torch.device, half: bool):
        self.spec, self.provider = members[0].spec, f"torch {device.type}, stacked"
        self._device, self._half, self._count = device, half, len(members)
        self.starts, self.steps = CudaGraphs(device, "start"), CudaGraphs(device, "step")
        first = members[0].policy
        self._methods = _Methods(empty_policy(type(first), first.config).to("meta").eval())
        self._methods.policy.is_stacked = True
        self._weights = _stack_weights([member.policy for member in members], device, half)

    def start(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        memory, state = self.starts(self._start_all, _tensors(buckets.pad_text(text)))
        return self._outside(memory, len(text.slots)), self._outside(state, len(text.slots))

    def step(self, memory: Named, state: Named, seen: Any) -> tuple[Floats, Floats, Named, Named]:
        assert self.spec.kind.pad
        count, width = seen.mask.shape
        padded = self.spec.kind.pad(seen)._replace(parts=pad_parts(seen.parts))
        # A map's state gets the width of the map that follows it, so that the two make one shape.
        narrowest = {"tokens": buckets.TOKENS, "steps": buckets.STEPS, "nodes": padded.mask.shape[1]}
        inputs = self._gathered([memory, state], narrowest)
        step, following, outputs = self.steps(partial(self._step_all, seen), _tensors(padded), *inputs)
        scores, word_scores = (step[name][:, :count].cpu().numpy() for name in ("scores", "word_scores"))
        added = {
            name: outputs[name][:, *map(slice, output.batch_shape(seen))].cpu().numpy()
            for name, output in self.spec.outputs.items()
            if name in outputs
        }
        return scores[:, :, :width], word_scores, self._outside(following, count), added

    def to_host(self, tensors: Named) -> list[Named]:
        tensors = {name: each.read() if isinstance(each, Rows) else each for name, each in tensors.items()}
        return [
            {name: each.select(self._axis(name), member).cpu().numpy() for name, each in tensors.items()}
            for member in range(self._count)
        ]

    def from_host(self, members: Sequence[Named]) -> Named:
        joined = {name: np.stack([own[name] for own in members], self._axis(name)) for name in members[0]}
        return {name: torch.as_tensor(array, device=self._device) for name, array in joined.items()}

    def of_one(self, tensors: Named) -> Named:
        """A lone member's own batch, as `step` takes it."""
        return {
            name: torch.as_tensor(each, device=self._device).unsqueeze(self._axis(name))
            for name, each in tensors.items()
        }

    def load_weights(self, policies: Sequence[Policy]) -> None:
        """Of other members of the same shape. The graphs stay valid, as the addresses do not change."""
        for place, policy in enumerate(policies):
            for name, weight in policy.state_dict().items():
                self._weights[f"policy.{name}"][place].copy_(weight)

    def _start_all(self, text: Tensors) -> Sequence[Tensors]:
        memory, state = self._each_member("start", [], TextBatch(**text))
        return memory, _in_fp32(state)

    def _step_all(self, like: Any, seen: Tensors, *held: Tensors) -> Sequence[Tensors]:
        inside = [{name: each.movedim(self._axis(name), 0) for name, each in own.items()} for own in held]
        step = self._each_member("step", inside, with_arrays(like, seen))
        scores = {"scores": step.scores, "word_scores": step.word_scores}
        return _in_fp32(scores), _in_fp32(step.state), _in_fp32(step.outputs)

    def _each_member(self, method: str, own: list[Tensors], shared: object) -> Any:
        def one(weights: Tensors, own: list[Tensors]) -> Any:
            return functional_call(self._methods, weights, (method, *own, shared))

        with (
            torch.no_grad(),
            torch.autocast(self._device.type, torch.float16, self._half, cache_enabled=False),
        ):
            return vmap(one)(self._weights, own)

    def _axis(self, name: str) -> int:
        return numbered_axes(self.spec.ragged, name)

    def _gathered(self, groups: Sequence[Named], narrowest: Mapping[str, int]) -> list[dict[str, Gathered]]:
        """Padded to a bucket. Row 0 of a table is zeros, so there it is the rows' numbers that are padded."""

        def bucketed(name: str, shape: Sequence[int]) -> tuple[int, ...]:
            sizes = [buckets.episodes(shape[0]), *shape[1:]]
            if ragged := self.spec.ragged.get(name):
                sizes[ragged.axis] = buckets.bucket(sizes[ragged.axis], narrowest[ragged.length])
            return tuple(sizes)

        stored = [(name, each) for own in groups for name, each in own.items() if isinstance(each, Rows)]
        padded = [buckets.padded(each.numbers, bucketed(name, each.numbers.shape)) for name, each in stored]
        uploaded = iter(upload(padded, self._device) if padded else ())

        def gathered(name: str, each: Rows | Tensor) -> Gathered:
            if not isinstance(each, Rows):
                return Gathered(bucketed(name, each.shape), each.dtype, partial(_pad, each))
            table, numbers = each.table, next(uploaded)
            return Gathered((*numbers.shape, *table.shape[1:]), table.dtype, partial(_gather, table, numbers))

        return [{name: gathered(name, each) for name, each in own.items()} for own in groups]

    def _outside(self, tensors: Tensors, count: int) -> Named:
        return {name: tensor.movedim(0, self._axis(name))[:count] for name, tensor in tensors.items()}


def _gather(table: Tensor, numbers: Tensor, into: Tensor) -> None:
    torch.index_select(table, 0, numbers.flatten(), out=into.view(-1, *table.shape[1:]))


def _pad(tensor: Tensor, into: Tensor) -> None:
    into.zero_()[tuple(map(slice, tensor.shape))] = tensor


def _tensors(batch: Any) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays_of(batch).items()}


def _in_fp32(tensors: Tensors) -> Tensors:
    return {name: each.float() if each.is_floating_point() else each for name, each in tensors.items()}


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
