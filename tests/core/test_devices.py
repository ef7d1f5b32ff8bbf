"""The GPU runtimes. Each test runs on the CPU too, where all but the recording of CUDA graphs is the same."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.members import sharp_member
from vlnse.base.devices import choose_device
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import member_folder
from vlnse.bundle.recording import Script, play, worst_errors
from vlnse.bundle.scripts import random_observation, varied_scripts
from vlnse.ensemble.engine import Ensemble
from vlnse.runtimes import device_store as pages
from vlnse.runtimes.bound_backend import BoundRuntime
from vlnse.runtimes.choice import torch_ensemble
from vlnse.runtimes.onnx_backend import CUDA, ENCODE_GRAPH, STEP_GRAPH, open_session
from vlnse.runtimes.stacked_backend import stacked_ensemble
from vlnse_export.bundling import Options, export_members
from vlnse_server.torch_source import TorchSource

ARCHS = ["prevalent", "past-action", "envdrop", "prevalent", "oscar", "past-action"]


@pytest.fixture(scope="module")
def members():
    # With a higher gain the state is chaotic, and plain torch misses its own scores over a long episode.
    return [sharp_member(arch, seed, gain=2.5) for seed, arch in enumerate(ARCHS)]


@pytest.fixture(scope="module")
def bundle(members, tmp_path_factory):
    export_members(members[:3], "sum", folder := tmp_path_factory.mktemp("bound") / "bundle", {})
    return folder


@pytest.fixture(params=["stacked", "bound"])
def pair(request, members, device, monkeypatch):
    """An ensemble with its memory on the device, and the same one under plain torch on the CPU."""
    monkeypatch.setattr(pages, "FIRST_ROWS", 8)  # so that the tables must grow under open episodes
    if request.param == "stacked":
        return stacked_ensemble(members, "sum", choose_device(device)), torch_ensemble(members)
    plain, bundle = torch_ensemble(members[:3]), request.getfixturevalue("bundle")
    runtimes = [
        BoundRuntime(
            spec,
            *(
                open_session(member_folder(bundle, i) / name, device, 1)
                for name in (ENCODE_GRAPH, STEP_GRAPH)
            ),
        )
        for i, spec in enumerate(plain.spec.members)
    ]
    return Ensemble(plain.spec, runtimes, plain.tokenizers), plain


def errors(ours, theirs, scripts):
    return worst_errors(list(chain(*play(ours, scripts))), list(chain(*play(theirs, scripts))))


def test_every_member_gets_its_plain_scores_in_its_own_place(pair):
    ours, plain = pair
    random = np.random.default_rng(0)
    long = Script("go up the stairs", [random_observation(random, 32, 2, True) for _ in range(19)])
    assert errors(ours, plain, [*varied_scripts(plain.spec), long]).max() < 1e-4


def test_old_states_stay_valid_and_a_nan_reaches_no_other_episode(pair):
    (ours, plain), random = pair, np.random.default_rng(0)
    texts = [ours.tokenize(text, False) for text in ("walk past the sofa and stop", "stop", "turn left")]
    many, few = (random_observation(random, 32, count, True) for count in (6, 1))
    states = ours.start(texts)
    [expected] = plain.step(plain.start(texts[1:2]), [few])
    for _ in range(3):  # each round reuses the rows that the last one filled with NaN
        bad, good, _ = ours.step(states, [replace(many, features=many.features * np.nan), few, many])
        assert not bad.finite
        np.testing.assert_allclose(good.member_scores, expected.member_scores, rtol=0, atol=1e-4)
        np.testing.assert_allclose(good.attention(), expected.attention(), rtol=0, atol=1e-4)


def test_finished_episodes_give_their_rows_back(pair):
    ours, plain = pair
    capacities = []
    for _ in range(6):
        play(ours, varied_scripts(plain.spec)[:1])
        capacities.append([own.capacity for own in ours.runtimes[0].pages.values()])
    assert capacities[1] == capacities[-1]


def test_members_of_one_shape_share_a_runtime_and_a_few_recordings(members, device):
    assert len(stacked_ensemble(members, "sum", choose_device(device)).runtimes) == 4
    ours, random = stacked_ensemble(members[::3], "sum", choose_device(device)), np.random.default_rng(0)
    scripts = [
        Script(
            "go on " * words,
            [random_observation(random, 32, count, False) for count in random.integers(14, size=3)],
        )
        for words in (1, 5, 12, 30)
    ]
    plain = torch_ensemble(members[::3])
    assert all(errors(ours, plain, [script]).max() < 1e-4 for script in scripts)
    assert len(ours.runtimes[0].replays) == 2  # a start and a step


def test_half_precision_stays_close_and_the_server_checks_it(members, device):
    ours = stacked_ensemble(members[:2], "sum", choose_device(device), half=True)
    plain = torch_ensemble(members[:2])
    assert 1e-4 < errors(ours, plain, varied_scripts(plain.spec)[:2]).max() < 0.1
    with pytest.raises(InputError, match="miss plain torch's scores"):
        TorchSource(None, device, "fp32", 0.99).check(ours, plain)


def test_the_server_refuses_half_precision_that_decides_otherwise(members):
    with pytest.raises(InputError, match="agree with fp32"):
        TorchSource(None, "cpu", "fp16", 0.99).check(
            torch_ensemble(members[:1]), torch_ensemble(members[3:4])
        )


def test_what_a_graph_records_never_waits_for_the_device(members):
    used = set()

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator)
            return operator(*args, **kwargs or {})

    for member in filter(lambda member: member.policy.stackable, members[1:]):
        ours = stacked_ensemble([member], "sum", torch.device("cpu"))  # a lone runtime stays on this thread
        with Listening():
            play(ours, varied_scripts(ours.spec)[:1])
    assert torch.ops.aten.bmm.default in used
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [operator for operator in used if waiting & set(operator.tags)]


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.1)])
def test_a_bundle_on_cuda_keeps_its_memory_there(members, tmp_path, precision, limit):
    export_members(members, "sum", tmp_path / "bundle", {}, Options(precision))
    ours = load_bundle(tmp_path / "bundle", "cuda").ensemble
    assert all(isinstance(runtime, BoundRuntime) and runtime.provider == CUDA for runtime in ours.runtimes)
    assert errors(ours, torch_ensemble(members), varied_scripts(ours.spec)).max() < limit
