"""What stands between a user and a GPU. The driver and torch's view of the cards are stand-ins."""

import ctypes
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.gpu import run_stage
from benchmarks.rows import time_peer
from tests.members import make_member
from vlnse.base.devices import choose_device
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.models.policy import as_tensors
from vlnse.runtimes import cuda_graphs, cuda_provider
from vlnse.runtimes.ort import onnxruntime
from vlnse.world.observation import pack_text
from vlnse_export.int8 import save_overflow_probe


@pytest.fixture
def driver(monkeypatch):
    """One H100 under a driver for CUDA 13, until a test changes that."""
    state = SimpleNamespace(version=13000, status=0, count=1, capability=(9, 0), loads=True)

    def answers(find):
        return lambda pointer, *arguments: setattr(pointer._obj, "value", find(*arguments))

    def load(name):
        if not state.loads:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(
            cuInit=lambda flags: state.status,
            cuDriverGetVersion=answers(lambda: state.version),
            cuDeviceGetCount=answers(lambda: state.count),
            cuDeviceGet=answers(lambda number: number),
            cuDeviceGetAttribute=answers(lambda attribute, card: state.capability[attribute - 75]),
        )

    stand_in = SimpleNamespace(CDLL=load, byref=ctypes.byref, c_int=ctypes.c_int)
    monkeypatch.setattr(cuda_provider, "ctypes", stand_in)
    monkeypatch.setattr(cuda_provider, "_has_gpu_device", lambda: True)
    monkeypatch.setattr(cuda_provider, "_decide", cuda_provider._decide.__wrapped__)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda_provider.CUDA])
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return state


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 12080}, "needs driver 580"),
        (
            {"capability": (7, 0)},
            "capability 7.0, .* CUDA 13, which needs 7.5",
        ),
        ({"loads": False}, "libcuda.so.1: cannot open shared object file"),
    ],
)
def test_an_unfit_gpu_is_refused_with_the_reason_and_auto_does_without_it(driver, change, reason, caplog):
    assert cuda_provider.uses_cuda("auto") and not cuda_provider.uses_cuda("cpu")
    vars(driver).update(change)
    with pytest.raises(InputError, match=reason):
        cuda_provider.uses_cuda("cuda")
    assert not cuda_provider.uses_cuda("auto") and re.search(reason, caplog.text)


def test_a_gpu_that_is_absent_or_hidden_is_no_cause_for_a_warning(driver, caplog):
    with pytest.raises(InputError, match="last GPU here is cuda:0"):
        cuda_provider.uses_cuda("cuda:1")
    driver.status = 100
    assert not cuda_provider.uses_cuda("auto") and not caplog.text


def test_a_missing_library_is_named_and_nothing_reaches_standard_output(driver, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13: absent"))
    with pytest.raises(InputError, match=r"libcublas\.so\.13.*pip install"):
        cuda_provider.uses_cuda("cuda")
    assert not capsys.readouterr().out


@pytest.mark.skipif(cuda_provider.CUDA not in onnxruntime.get_available_providers(), reason="a CPU build")
def test_onnx_runtimes_own_error_is_shown_where_the_checks_miss_it(tmp_path, capsys):
    save_overflow_probe(tmp_path / "any.onnx")
    with pytest.raises(InputError, match=r"could not use GPU 0.*(Failed to load library|CUDA failure)"):
        cuda_provider.open_on_cuda(tmp_path / "any.onnx", onnxruntime.SessionOptions(), 0)
    assert not capsys.readouterr().out


@pytest.fixture
def cards(monkeypatch):
    state = SimpleNamespace(current=0, capability=(9, 0))
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: state.current,
        "set_device": lambda card: setattr(state, "current", getattr(card, "index", card)),
        "get_device_capability": lambda number: state.capability,
        "get_arch_list": lambda: ["sm_75", "sm_90", "sm_120", "compute_120"],
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return state


def test_torch_does_without_a_card_for_which_it_has_no_kernels(cards, caplog):
    assert choose_device("cuda:1") == torch.device("cuda", 1) and not torch.backends.cudnn.allow_tf32
    cards.capability = 6, 1
    with pytest.raises(InputError, match=r"capability 6\.1, and this torch needs 7\.5"):
        choose_device("cuda")
    assert choose_device("auto").type == "cpu" and "Using the CPU" in caplog.text


def test_processes_take_a_gpu_each_and_only_searches_may_share(cards, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert Group(1, 2).device("auto").index == 1
    with pytest.raises(InputError, match="--device cuda:1 gives 1"):
        Group(1, 2).device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(InputError, match="Each of the 3 processes needs a GPU"):
        Group(2, 3).device("auto")
    assert Group(2, 3).device("auto", may_share=True).index == 0 and Group(2, 3).device("cpu").type == "cpu"


def test_a_step_does_not_wait_for_a_running_start():
    starts, steps = (cuda_graphs.CudaGraphs(torch.device("cpu"), kind) for kind in ("start", "step"))
    given, running, stepped, waited = {"rows": torch.ones(2)}, threading.Event(), threading.Event(), []

    def slow(group):
        if len(starts):  # once it is recorded
            running.set()
            waited.append(stepped.wait(10))
        return [group]

    starts._recorded[(given["rows"].shape,)] = starts._record(slow, given, ())
    steps(lambda group: [group], given)
    (thread := threading.Thread(target=starts, args=(slow, given))).start()
    running.wait(10)
    steps(lambda group: [group], given)
    stepped.set()
    thread.join()
    assert waited == [True]


def test_shapes_past_the_limit_run_without_a_graph_and_evict_none(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    graphs = cuda_graphs.CudaGraphs(torch.device("cpu"), "step")
    for value, size in enumerate([1, 2, 3, 1, 3]):
        [found] = graphs(lambda group: [{"rows": 2 * group["rows"]}], {"rows": torch.full([size], value)})
        assert found["rows"].tolist() == [2 * value] * size
    assert list(graphs._recorded) == [((1,),), ((2,),)]


def test_envdrops_lstm_stays_in_fp32_under_autocast(device):
    policy, seen = make_member("envdrop").policy.to(device), []
    policy.reader.register_forward_hook(
        lambda layer, given, result: seen.append((torch.is_autocast_enabled(device), result[0].data.dtype))
    )
    with torch.autocast(device, torch.bfloat16):
        policy.start(as_tensors(pack_text([np.ones(3, np.int64)]), device))
    assert seen == [(False, torch.float32)]


def test_a_peer_written_for_a_cpu_runs_on_the_benchmarks_device(tmp_path):
    (tmp_path / "beside.py").write_text("WIDTH = 3")
    (script := tmp_path / "peer.py").write_text(
        "import json, sys, torch, beside\n"
        "torch.Tensor.cuda = lambda self: self\n"
        "model, rows = torch.nn.Linear(beside.WIDTH, 2), torch.ones(1, 3)\n"
        "model.load_state_dict(model.state_dict())\n"
        "print(json.dumps({sys.argv[1]: [each.device.type for each in (model(rows), rows.cuda())]}))"
    )
    assert time_peer(f"{sys.executable} {script} where", "meta") == [{"where": ["meta", "meta"]}]


@pytest.mark.parametrize(
    ("ending", "seconds", "outcome"),
    [("", 30, "passed"), ("1 / 0", 30, "failed"), ("import time; time.sleep(60)", 2, "out of time")],
)
def test_a_stage_keeps_what_it_printed_however_it_ends(tmp_path, ending, seconds, outcome):
    (tmp_path / "stage.py").write_text(f"""print('{{"step_ms": 3}}\\nloaded', flush=True)\n{ending}""")
    result = run_stage(["stage"], seconds, {"PYTHONPATH": str(tmp_path)})
    assert (result["outcome"], result["rows"]) == (outcome, [{"step_ms": 3}])
    assert result["printed"].startswith("loaded")
