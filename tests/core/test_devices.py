"""The GPU runtimes. Each test runs on the CPU too, where all but the recording of CUDA graphs is the same."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vlnse
from tests.members import make_member, sharp_member
from tests.search.support import save_members
from vlnse.base.devices import choose_device
from vlnse.base.errors import InputError
from vlnse.bundle.batch_sizes import BatchSizes, measure_batches, warm_up
from vlnse.bundle.loading import load_bundle, open_graphs
from vlnse.bundle.scripts import random_observation, random_walk, typical_scripts, varied_scripts
from vlnse.bundle.self_check import Script, play, record, step_errors
from vlnse.bundle.stacking import check_stacked
from vlnse.protocol.torch_source import TorchSource
from vlnse.report.study import Options as ReportOptions
from vlnse.report.study import study
from vlnse.report.subject import load_subject
from vlnse.runtimes import device_store, torch_backend
from vlnse.runtimes.choice import torch_ensemble
from vlnse.runtimes.ort import CUDA
from vlnse.runtimes.stacked_backend import StackedBackend
from vlnse_export.bundling import Options, export_members

ARCHS = ["prevalent", "past-action", "envdrop", "prevalent", "oscar", "past-action"]
PANORAMIC = ["duet", "hamt"]


@pytest.fixture(scope="module")
def members():
    return [sharp_member(arch, seed) for seed, arch in enumerate(ARCHS)]


@pytest.fixture(scope="module")
def bundle(members, tmp_path_factory):
    export_members(members[:3], "sum", folder := tmp_path_factory.mktemp("bound") / "bundle", {})
    return folder


@pytest.fixture(params=["stacked", "bound"])
def pair(request, members, device, monkeypatch):
    """An ensemble with its memory on the device, and the same one under plain torch on the CPU."""
    monkeypatch.setattr(device_store, "FIRST_ROWS", 8)  # so that the tables must grow under open episodes
    if request.param == "stacked":
        return stacked_ensemble(members, "sum", choose_device(device)), torch_ensemble(members)
    plain, bundle = torch_ensemble(members[:3]), request.getfixturevalue("bundle")
    return open_graphs(bundle, plain.spec, device, on_device=True), plain


def stacked_ensemble(members, vote, device, half=False):
    return torch_ensemble(members, vote, device, stacked=True, half=half)


def errors(ours, theirs, scripts, states_too=True):
    return step_errors(ours, scripts, record(theirs, scripts), states_too)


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
        capacities.append([len(own) for store in ours.runtimes[0][1:] for own in store.in_use.values()])
    assert capacities[1] == capacities[-1]


def test_an_episode_is_charged_its_real_bytes_wherever_they_are(pair):
    footprints = []
    for ensemble in pair:
        [state] = ensemble.start([ensemble.tokenize("walk past the sofa", False)])
        for seen in random_walk(np.random.default_rng(0), 32, [3, 2, 4], True):
            state = ensemble.step([state], [seen])[0].state
        footprints.append(ensemble.footprint(state))
    assert footprints[0] == footprints[1]
    assert footprints[0].memory > 6 * 128 * 4 * len(pair[0].spec.members)


def test_a_table_that_cannot_grow_fails_one_start_alone(pair, monkeypatch):
    ours, plain = pair
    scripts = varied_scripts(plain.spec)
    play(ours, scripts[1:2])
    with monkeypatch.context() as patch:
        patch.setattr(type(ours.runtimes[0].memories._device), "grown", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            play(ours, scripts)
    assert errors(ours, plain, scripts).max() < 1e-4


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
    assert len(ours.runtimes[0].backend.starts) == len(ours.runtimes[0].backend.steps) == 1


@pytest.mark.parametrize("arch", ["prevalent", *PANORAMIC])
def test_after_its_warm_up_usual_episodes_record_nothing_and_take_no_more_memory(arch, device):
    ours = stacked_ensemble([make_member(arch)], "sum", choose_device(device))
    [(backend, _, _)] = ours.runtimes
    warm_up(ours, BatchSizes(steps=16, tokens=512))
    recorded = [(len(each), each.nbytes) for each in (backend.starts, backend.steps)]
    for count in (1, 3, 11):
        play(ours, typical_scripts(ours.spec)[count : 2 * count])
    assert [(len(each), each.nbytes) for each in (backend.starts, backend.steps)] == recorded
    # However many shapes there are, they hold about one copy of the largest batch's KV cache.
    [longest] = ours.start([ours.tokenize("go " * 126, True)])
    largest = 16 * 128 * ours.footprint(longest).memory / longest.instruction.length
    assert len(backend.steps) <= 24 and backend.steps.nbytes < 3 * largest


@pytest.mark.parametrize(
    ("fixed_cost", "free_bytes", "expected"),
    [
        (0, 1e12, (32, 320)),
        (40, 1e12, (256, 8192)),
        (1e6, 1e12, (512, 16384)),
        (1e6, 7e7, (64, 2048)),
        (1e6, None, (32, 320)),
    ],
)
def test_a_devices_batches_grow_while_that_pays_and_fits(fixed_cost, free_bytes, expected, monkeypatch):
    """The clock is a device on which a batch costs `fixed_cost`, and each of its episodes 1."""
    ensemble, spent = torch_ensemble([make_member()]), []
    run = ensemble.run

    def counted(work):
        spent.append(fixed_cost + len(results := run(work)))
        return results

    monkeypatch.setattr(ensemble, "run", counted)
    assert measure_batches(ensemble, BatchSizes(32, 320), free_bytes, lambda: sum(spent)) == expected


@pytest.mark.parametrize("arch", ["prevalent", "duet"])
def test_the_commands_give_the_same_figures_through_the_stacked_path(
    arch, device, world, tmp_path, monkeypatch
):
    paths = save_members(tmp_path, [make_member(arch, seed=seed, max_moves=4) for seed in range(3)])
    split = vlnse.open_split(world.data, "val_unseen:a")
    split = split.subset(
        replace(each, instruction="go to the sofa " * (1 + n % 5))
        for n, each in enumerate(split.episodes[:80])
    )
    features, steps = vlnse.open_features(world.features), Mock(side_effect=StackedBackend.step)
    monkeypatch.setattr(StackedBackend, "step", lambda *given: steps(*given))

    def large_batches():
        """Those of the check against plain torch have at most five episodes."""
        return sum(len(each.args[-1].mask) > 5 for each in steps.call_args_list)

    def figures(name, device):
        out, counts = tmp_path / f"{name}.json", [large_batches()]
        vlnse.find_ensemble(paths, split, features, out, device=device, min_size=2, rule="paper")
        counts.append(large_batches())
        report = study(
            load_subject(out), split, features, choose_device(device), ReportOptions(line_points=0)
        )
        tried = {each.members: each.metrics["ne"] for each in report.search.ensembles}
        return tried | {"report": report.ensemble.metrics["ne"]}, np.diff([*counts, large_batches()])

    expected, calls = figures("plain", "cpu")
    assert not calls.any()
    for module in ("vlnse.bundle.stacking", "vlnse.search.contenders"):
        monkeypatch.setattr(f"{module}.STACKING_DEVICES", {device})
    found, calls = figures("stacked", device)
    assert found == pytest.approx(expected) and len({*found.values()}) > 3 and calls.all()


def test_half_precision_stays_close_and_the_server_checks_it(members, device):
    ours = stacked_ensemble(members[:2], "sum", choose_device(device), half=True)
    plain = torch_ensemble(members[:2])
    assert 1e-4 < errors(ours, plain, varied_scripts(plain.spec)[:2], False).max() < 0.1
    with pytest.raises(InputError, match="miss plain torch's scores"):
        check_stacked(ours, plain)


def test_the_server_refuses_half_precision_that_decides_otherwise(members):
    with pytest.raises(InputError, match="agree with fp32"):
        TorchSource(None, "cpu", "fp16", 0.99, print).check_agreement(
            torch_ensemble(members[:1]), torch_ensemble(members[3:4])
        )


def test_what_a_graph_records_never_waits_for_the_device(members):
    used = set()

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator)
            return operator(*args, **kwargs or {})

    for member in filter(
        lambda member: member.policy.stackable, [*members[1:], *map(sharp_member, PANORAMIC)]
    ):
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
    assert ours.on_device and ours.provider == CUDA
    assert errors(ours, torch_ensemble(members), varied_scripts(ours.spec), precision == "fp32").max() < limit


class KeepsTensors(torch_backend.TorchBackend):
    """As it does on a GPU."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.on_host = False


@pytest.mark.parametrize("arch", PANORAMIC)
def test_maps_and_histories_are_stacked_in_few_shapes_and_in_half_precision(arch, device):
    members = [sharp_member(arch, seed) for seed in range(2)]
    plain = torch_ensemble(members)
    ours, half = (stacked_ensemble(members, "sum", choose_device(device), each) for each in (False, True))
    scripts = typical_scripts(plain.spec)[:3]  # a batch that is no power of two
    assert all(errors(ours, plain, each).max() < 1e-4 for each in (scripts, scripts[:1]))
    [(backend, _, _)] = ours.runtimes
    assert len(backend.steps) <= 8 < sum(len(each.observations) for each in scripts)
    assert errors(ours, plain, varied_scripts(plain.spec)).max() < 1e-4
    assert 1e-4 < errors(half, plain, scripts[:1], False).max() < 0.1


@pytest.mark.parametrize("arch", PANORAMIC)
def test_a_map_or_a_history_can_stay_on_the_device(arch, device, tmp_path, monkeypatch):
    monkeypatch.setattr(device_store, "FIRST_ROWS", 8)
    export_members([member := sharp_member(arch)], "sum", tmp_path / "bundle", {})
    plain = torch_ensemble([member])
    bound = open_graphs(tmp_path / "bundle", plain.spec, device, on_device=True)
    with monkeypatch.context() as patch:  # or else, on a CPU, it would be `plain` over again
        patch.setattr(torch_backend, "TorchBackend", KeepsTensors)
        under_torch = torch_ensemble([sharp_member(arch)], "sum", choose_device(device))
    for ours in (bound, under_torch):
        assert errors(ours, plain, varied_scripts(plain.spec)).max() < 1e-4
        [(_, memories, states)] = ours.runtimes
        assert min(len(rows) for rows in memories.in_use.values()) > 8  # its tables were used, and grew
        assert isinstance(states, device_store.DeviceStore)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:99"])
def test_a_device_that_is_not_here_is_refused_by_name(name, bundle):
    for use in (choose_device, partial(load_bundle, bundle)):
        with pytest.raises(InputError, match=name):
            use(name)


def test_a_limit_on_cores_reaches_every_runtime():
    program = (
        "from vlnse.base.machine import *; usable_cores(); limit_cores(1); import torch; "
        "print(usable_cores(), member_threads(1), torch.get_num_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"1 [1] 1\n"
