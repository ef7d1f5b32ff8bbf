"""Declared parts and outputs, through a server that does not have the architecture's code."""

from dataclasses import replace

import numpy as np
import pytest

import vlnse
from benchmarks.servers import load
from tests.commands import run, run_json
from tests.recordings.support import recording
from tests.servers import serving
from tests.serving.episodes import port_of
from vlnse.bundle.scripts import varied_scripts
from vlnse.evaluation.remote import to_client
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused
from vlnse.protocol.requests import read_observation
from vlnse.protocol.sources import BundleSource
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.replay import replay
from vlnse.runtimes.choice import torch_ensemble
from vlnse_client import Client, InvalidInput, ModelFailure, OutputSpec, Part, PartSpec
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import fill_observation


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def walk(members, client):
    """An instruction, its observations, and plain torch's outcomes."""
    ensemble, outcomes = torch_ensemble(members), []
    script = varied_scripts(ensemble.spec)[3]
    [state] = ensemble.start([ensemble.tokenize(script.instruction, truncate=True)])
    for seen in script.observations:
        outcomes += ensemble.step([state], [seen])
        state = outcomes[-1].state
    return script.instruction, [to_client(seen, client.describe()) for seen in script.observations], outcomes


def assert_equal(found, expected):
    """Each has decisions or outcomes."""
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.member_scores, theirs.member_scores, atol=1e-4)
        assert ours.outputs.keys() == {"sign_scores", "speed"}
        for name, output in ours.outputs.items():
            np.testing.assert_allclose(output.values, theirs.outputs[name].values, atol=1e-4, strict=True)
            assert list(output.ids) == list(theirs.outputs[name].ids)


def test_describe_gives_them_and_the_load_tester_sends_them(server, client):
    described = client.describe()
    assert described.parts == {"signs": PartSpec((5,), 9), "ranges": PartSpec((3, 4), None)}
    assert described.outputs == {
        "sign_scores": OutputSpec((), "signs", "sum"),
        "speed": OutputSpec((2,), None, "mean"),
    }
    printed = run("vlnse-client", "describe", server.address).stdout
    assert "the part 'signs'" in printed and "sign_scores" in printed
    report = load(server.address, "--concurrency", 3, "--duration", 0.5, "--warmup", 0)
    assert (report["status"], report["errors"]) == (0, {})


def test_in_process(bundle, walk):
    text, observations, expected = walk
    with vlnse.load(bundle) as navigator, navigator.episode(text) as episode:
        assert_equal([episode.step(seen) for seen in observations], expected)


def test_failover_recording_and_replay(bundle, walk, tmp_path):
    text, observations, expected = walk
    with serving(bundle) as first, Client(first.address) as client, client.episode(text) as episode:
        decisions = [episode.step(seen) for seen in observations[:3]]
        first.stop()
        with recording(bundle, tmp_path, "--port", port_of(first.address)):
            decisions += [episode.step(seen, timeout=60) for seen in observations[3:]]
            assert episode.replays == 1
            episode.close()
    assert_equal(decisions, expected)

    [replayed] = replay(BundleSource(bundle, "cpu").load(), Recordings([tmp_path]), None)
    assert_equal(replayed.outcomes, expected)
    recorded = replayed.episode.steps[0].decision.outputs["sign_scores"]
    assert recorded.values == decisions[0].outputs["sign_scores"].values.tobytes()
    report = run_json("vlnse", "replay", tmp_path, "--bundle", bundle)
    assert (report["steps"], report["agreement"]) == (len(observations), 1)


def signs(count, width=5, value=1.0):
    return Part(np.full((count, width), value), [f"s{row}" for row in range(count)])


def test_a_bad_part_is_refused_by_name_and_the_episode_goes_on(client, walk):
    text, observations, expected = walk
    good = observations[0].parts
    faults = [
        (None, r"part '\w+', which is missing"),
        ({"ranges": good["ranges"]}, r"'signs', which is missing. Give up to 9 rows of shape \(5,\)"),
        ({**good, "ranges": np.ones((4, 3))}, r"'ranges' has shape \(4, 3\).* of shape \(3, 4\)"),
        ({**good, "ranges": Part(np.ones((3, 4)), list("abc"))}, "'ranges' .* takes no ids"),
        ({**good, "ranges": np.full((3, 4), np.inf)}, "'ranges' is not finite"),
        ({**good, "ranges": "far"}, "'ranges' must be an array of numbers"),
        ({**good, "signs": signs(2, width=6)}, r"'signs' has shape \(2, 6\)"),
        ({**good, "signs": 3.0}, r"'signs' has shape \(\)"),
        ({**good, "signs": signs(2, value=np.nan)}, "'signs' is not finite"),
        ({**good, "signs": signs(10)}, "10 rows, and the limit is 9"),
        ({**good, "signs": signs(20_000)}, "too many candidates, rows"),
        ({**good, "signs": np.ones((2, 5))}, "2 rows and 0 ids"),
        ({**good, "signs": Part(np.ones((2, 5)), ["a", "a"])}, "'a' is repeated"),
        ({**good, "signs": Part(np.ones((2, 5)), ["a", "b" * 257])}, "1 to 256 characters"),
        ({**good, "signs": Part(np.ones((2, 5)), [1, 2])}, "with text ids"),
        ({**good, "signs": Part(np.ones((2, 5)), "ab")}, "one text, not a list"),
        ([good["signs"]], "a dict by name"),
    ]
    with client.episode(text) as episode:
        for parts, message in faults:
            with pytest.raises(InvalidInput, match=message):
                episode.step(replace(observations[0], parts=parts))
        with pytest.raises(ModelFailure, match="not finite"):
            episode.step(replace(observations[0], parts={**good, "signs": signs(2, value=3e38)}))
        unread = replace(observations[0], parts={**good, "smell": [np.nan]})
        assert_equal([episode.step(unread)], expected[:1])
        empty = episode.step(replace(observations[1], parts={**good, "signs": []}))
        assert empty.outputs["sign_scores"].values.shape == (0,)


def test_any_shape_and_bytes_are_taken_whole_or_refused(bundle, walk):
    loaded, random, taken = BundleSource(bundle, "cpu").load(), np.random.default_rng(0), 0
    for _ in range(1000):
        fill_observation(seen := wire.Observation(), walk[1][0])
        rows = int(random.integers(3))
        shape = random.choice([0, 1, 5, 2**32 - 1], random.choice([0, 1, 2, 3, 500])).tolist()
        shape = [rows, 5] if random.random() < 0.5 else shape
        data = bytes(20 * rows + random.choice([0, 0, 1, 4]))
        seen.parts["signs"].CopyFrom(wire.Part(shape=shape, values=data, ids=list("abc")[:rows]))
        try:
            part = read_observation(seen, loaded, Limits()).parts["signs"]
        except Refused as refusal:
            assert refusal.cause == "invalid_input" and "'signs'" in str(refusal) and len(str(refusal)) < 200
        else:
            assert part.values.shape == (rows, 5) and part.values.tobytes() == data
            taken += 1
    assert 100 < taken < 900
