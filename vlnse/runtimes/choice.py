"""The one place that pairs a backend with a store.

| Members  | On a CPU                | On a GPU                                        |
| exported | OnnxBackend, HostStore  | BoundBackend, DeviceStore                       |
| in torch | TorchBackend, HostStore | TorchBackend or StackedBackend, and DeviceStore |

Each function imports its own library, so that a bundle needs no torch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vlnse.base.machine import member_threads
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.runtime import Backend, Runtime
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.ensemble.vote import Vote
from vlnse.runtimes.device_store import DeviceStore, Tables
from vlnse.runtimes.host_store import HostStore
from vlnse.world.text import Tokenizer

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession  # noqa: TID251

    from vlnse.members.member import Member


def onnx_ensemble(
    spec: EnsembleSpec,
    encoders: Sequence["InferenceSession"],
    steppers: Sequence["InferenceSession"],
    tokenizers: Sequence[Tokenizer],
    on_device: bool = False,
) -> Ensemble:
    """Episodes stay with the sessions' device if that is a GPU, or if `on_device`."""
    from vlnse.runtimes.onnx_backend import Graph, OnnxBackend
    from vlnse.runtimes.ort import CUDA

    provider = steppers[0].get_providers()[0]
    backend, graph, tables = OnnxBackend, Graph, None
    if on_device or provider == CUDA:
        from vlnse.runtimes.bound_backend import (  # onnx is slow to import
            BoundBackend,
            BoundGraph,
            OnnxTables,
        )

        backend, graph, tables = BoundBackend, BoundGraph, OnnxTables(steppers[0])
    backends = map(backend, spec.members, map(graph, encoders), map(graph, steppers))
    gpu = int(steppers[0].get_provider_options().get(CUDA, {}).get("device_id", 0)) if tables else None
    return Ensemble(spec, [_runtime(each, tables) for each in backends], tokenizers, gpu=gpu)


def torch_ensemble(
    members: Sequence["Member"],
    vote: Vote = "sum",
    device: "torch.device | None" = None,
    *,
    calibration: Calibration | None = None,
    stacked: bool = False,
    half: bool = False,
) -> Ensemble:
    """If `stacked`, members of one shape run as one model, and then in fp16 if `half`."""
    import torch

    from vlnse.members.loading import ensemble_spec
    from vlnse.runtimes.stacked_backend import StackedBackend, StackedTables
    from vlnse.runtimes.torch_backend import TorchBackend, TorchTables

    spec, device = ensemble_spec(members, vote, calibration), device or torch.device("cpu")
    groups: dict[object, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        groups[(stacked and member.stacking_shape) or index].append(index)

    threads = min(member_threads(len(members))) if len(members) > 1 else None
    runtimes = []
    for key, group in groups.items():
        if isinstance(key, int):
            backend = TorchBackend(members[key], device, threads)
            runtimes.append(_runtime(backend, None if backend.on_host else TorchTables()))
        else:
            runtimes.append(
                _runtime(StackedBackend([members[i] for i in group], device, half), StackedTables())
            )
    shared: dict[str, Tokenizer] = {}
    tokenizers = [shared.setdefault(member.tokenizer.definition, member.tokenizer) for member in members]
    gpu = None if device.type == "cpu" else device.index or 0
    return Ensemble(spec, runtimes, tokenizers, list(groups.values()), gpu)


def _runtime(backend: Backend, tables: Tables | None) -> Runtime:
    ragged = backend.spec.ragged
    if tables:
        return Runtime(backend, DeviceStore(ragged, tables), DeviceStore(ragged, tables))
    return Runtime(backend, HostStore(ragged, backend.listed), HostStore(ragged))
