"""Runs a peer's timing script, which was written for a CPU, on a GPU. It needs nothing of vlnse.

    PEERS_PYTHON benchmarks/peer_on_device.py cuda SCRIPT ARGUMENTS...

A torch model moves to the device when its weights are loaded, and takes its inputs there. ONNX Runtime gets
its CUDA provider, with TF32 off as in ours. `time.perf_counter` first waits for the device.
"""

import runpy
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def move_torch(device: torch.device) -> None:
    load = nn.Module.load_state_dict

    def inputs_there(module: nn.Module, arguments: Any, keywords: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda each: each.to(device), (arguments, keywords))

    def load_there(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = load(module, *arguments, **keywords)
        module.to(device).register_forward_pre_hook(inputs_there, with_kwargs=True)
        # By now the script may have turned off the research code's own calls of `.cuda()`.
        torch.Tensor.cuda = lambda tensor: tensor.to(device)  # type: ignore[method-assign,misc,assignment]
        return result

    nn.Module.load_state_dict = load_there  # type: ignore[method-assign,assignment]


def move_onnx_runtime(device: torch.device) -> None:
    import onnxruntime  # noqa: TID251

    open_session, cuda = onnxruntime.InferenceSession, "CUDAExecutionProvider"

    def open_there(model: Any, options: Any = None, **unused: Any) -> Any:
        settings = {"use_tf32": "0", "device_id": device.index or 0}
        session = open_session(model, options, providers=[(cuda, settings), "CPUExecutionProvider"])
        if session.get_providers()[0] != cuda:
            sys.exit("The peer's ONNX Runtime has no working CUDA provider, so it would be timed on the CPU.")
        return session

    onnxruntime.InferenceSession = open_there


def time_after_waiting(device: torch.device) -> None:
    clock = time.perf_counter

    def waited() -> float:
        torch.cuda.synchronize(device)
        return clock()

    time.perf_counter = waited


if __name__ == "__main__":
    chosen, script = torch.device(sys.argv[1]), Path(sys.argv[2])
    move_torch(chosen)
    if chosen.type == "cuda":
        time_after_waiting(chosen)
        if find_spec("onnxruntime"):
            move_onnx_runtime(chosen)
    sys.argv, sys.path[0] = sys.argv[2:], str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")
