"""What this machine's cores and memory allow, and what an ensemble asks of them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple, cast

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch.utils.flop_counter import FlopCounterMode

from vlnse.base.machine import usable_cores
from vlnse.bundle.manifest import read_manifest
from vlnse.bundle.self_check import Script, play
from vlnse.members.member import Member
from vlnse.runtimes import onednn
from vlnse.runtimes.choice import torch_ensemble
from vlnse.runtimes.ort import CPU, onnxruntime
from vlnse.runtimes.torch_backend import TorchBackend

READ_BYTES = 600_000_000  # far more than any cache holds


class Machine(NamedTuple):
    gmac_per_s: float  # fp32 multiply-adds, on all cores
    int8_gmac_per_s: float
    gb_per_s: float  # read from memory, by all cores


def measure_machine() -> Machine:
    cores = usable_cores()
    rows, weights = torch.rand(384, 768), torch.rand(3072, 768)
    blocks = [torch.ones(READ_BYTES // 4 // cores // 768, 768) for _ in range(cores)]
    levels, integers = (100 * rows).byte().numpy(), (50 * weights.T).char().numpy()

    def rate(product: Callable[[], object]) -> float:
        return cores * len(rows) * weights.numel() * _rounds_per_second(lambda core: product()) / 1e9

    # torch's default product runs at half speed on AMD's CPUs, so the limit is the best of the libraries.
    products: list[Callable[[], object]] = [
        partial(torch.mm, rows, weights.T),
        partial(onednn.product, rows, weights),
        _onnx_product("MatMul", rows.numpy(), weights.T.numpy()),
    ]
    reads = max(
        _rounds_per_second(read)
        for read in (lambda core: blocks[core] @ rows[0], lambda core: blocks[core].sum())
    )
    return Machine(
        max(map(rate, products)),
        rate(_onnx_product("MatMulInteger", levels, integers)),
        READ_BYTES * reads / 1e9,
    )


def _onnx_product(operator: str, rows: np.ndarray, weights: np.ndarray) -> Callable[[], object]:
    kind, result = helper.np_dtype_to_tensor_dtype(rows.dtype), helper.make_empty_tensor_value_info("result")
    graph = helper.make_graph(
        [helper.make_node(operator, ["rows", "weights"], ["result"])],
        operator,
        [helper.make_tensor_value_info("rows", kind, None)],
        [result],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])
    return partial(session.run, None, {"rows": rows})


def _rounds_per_second(work: Callable[[int], object]) -> float:
    """Each core works by itself, as members do. It is a limit, so the quickest round counts."""
    cores, seconds, threads = usable_cores(), [], torch.get_num_threads()
    with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for _ in range(15):
            began = time.perf_counter()
            list(pool.map(work, range(cores)))
            seconds.append(time.perf_counter() - began)
    torch.set_num_threads(threads)
    return 1 / min(seconds)


def gmac_an_episode(members: Sequence[Member], scripts: Sequence[Script]) -> float:
    """Of all matrix products, with no padding. Members of one shape are counted once."""
    counted: dict[str, float] = {}
    shapes = [member.policy.arch + member.policy.config.model_dump_json() for member in members]
    for shape, member in dict(zip(shapes, members, strict=True)).items():
        ensemble = torch_ensemble([member])
        # Not its twin on oneDNN, whose products the counter does not see, and which pads their rows.
        cast(TorchBackend, ensemble.runtimes[0].backend).policy = member.policy
        with FlopCounterMode(display=False) as counter:
            for script in scripts:
                play(ensemble, [script])
        counted[shape] = counter.get_total_flops() / 2e9 / len(scripts)
    return sum(counted[shape] for shape in shapes)


def limits(machines: Sequence[Machine], gmac: float, bundle: Path) -> dict[str, float]:
    """Throughput is bound by arithmetic, and a lone step by reading its weights once."""
    machine = Machine(*map(mean, zip(*machines, strict=True)))
    step_mb = sum(path.stat().st_size for path in bundle.glob("member-*/step.*")) / 1e6
    rate = machine.int8_gmac_per_s if read_manifest(bundle).precision == "int8" else machine.gmac_per_s
    return machine._asdict() | {
        "gmac_an_episode": gmac,
        "mb_a_step": step_mb,
        "episodes_per_s": rate / gmac,
        "step_ms": step_mb / machine.gb_per_s,
    }
