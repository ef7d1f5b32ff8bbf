import math
import shutil
from dataclasses import replace

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.commands import refusal
from tests.members import make_member
from tests.servers import serving
from tests.serving.episodes import (
    START,
    assert_scores,
    expected_scores,
    make_script,
    next_answer,
    play,
    port_of,
    raw_stream,
)
from vlnse.world.feature_identity import FeatureIdentity, FeatureScale
from vlnse_client import BundleMismatch, Candidate, Client, InvalidInput, Observation
from vlnse_client import navigator_pb2 as wire
from vlnse_client.load.traffic import synthetic_walk
from vlnse_client.observation import encode_step
from vlnse_export.bundling import export_members

DOOR = Candidate("door", 0.3, 0.0, np.ones(32))


def with_door(**changes):
    return Observation(0, 0, [replace(DOOR, **changes)])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (with_door(features=np.ones(31)), "width 31.*needs 32"),
        (with_door(features=np.ones((2, 16))), r"shape \(2, 16\)"),
        (with_door(features=np.full(32, np.nan)), "'door'.*NaN or infinity"),
        (with_door(features=[np.inf] + [0] * 31), "'door'.*NaN or infinity"),
        (with_door(features="door"), "are numbers"),
        (with_door(features=np.ones(2**21)), "message size"),
        (with_door(heading=90), "heading of candidate 'door'.*degrees"),
        (with_door(elevation=-30), "elevation of candidate 'door'.*degrees"),
        (with_door(heading=math.nan), "must be finite"),
        (with_door(heading=None), "are numbers"),
        (with_door(id=""), "1 to 256 characters"),
        (with_door(id=7), "text ids"),
        (Observation(270, 0, [DOOR]), "heading of the agent.*degrees"),
        (Observation(0, math.inf, [DOOR]), "elevation of the agent is inf"),
        (Observation(0, 0, [DOOR, DOOR]), "'door' is repeated"),
        (Observation(0, 0, [replace(DOOR, id=str(n)) for n in range(65)]), "65 candidates.*64"),
        (Observation(0, 0, [DOOR], np.ones((32, 36))), r"shape \(32, 36\)"),
        (Observation(0, 0, [DOOR], np.ones((36, 8))), "width 8"),
        (Observation(0, 0, [DOOR], np.full((36, 32), np.nan)), "panorama is not finite"),
        ({"heading": 0}, "takes an Observation"),
    ],
)
def test_a_bad_step_names_its_cause_and_counts_as_never_sent(client, ensemble, bad, message):
    script = make_script(0, steps=2)
    with client.episode(script.text) as episode:
        first = episode.step(script.observations[0])
        with pytest.raises(InvalidInput, match=message):
            episode.step(bad)
        assert_scores([first, episode.step(script.observations[1])], expected_scores(ensemble, script))


def test_angles_at_their_limits_are_accepted_even_as_float32(client):
    with client.episode("go up") as episode:
        assert (
            len(episode.step(Observation(np.float32(-4 * np.pi), np.float32(np.pi / 2), [DOOR])).scores) == 2
        )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n", {}, "blank"),
        ("go " * 100, {}, "102 tokens.*truncate=True"),
        ("go " * 3000, {"truncate": True}, "9000 characters"),
        ("go " * 2**21, {}, "message size"),
        ("\ud800", {}, "must be text"),
        (5, {}, "must be text"),
        ("go", {"max_moves": 0}, "at least 1"),
        ("go", {"max_moves": 257}, "limit is 256"),
    ],
    ids=range(8),
)
def test_a_bad_start_names_its_cause(client, text, options, message):
    with pytest.raises(InvalidInput, match=message):
        client.episode(text, **options)


def test_truncation_and_pins(client):
    with client.episode("go " * 100, truncate=True) as cut, client.episode("go", bundle=cut.bundle) as whole:
        assert (cut.truncated, whole.truncated) == (True, False)
    with pytest.raises(BundleMismatch, match="pinned to bundle 'other'"):
        client.episode("go", bundle="other")


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([encode_step(with_door(), 1, 1)], "must be a Start"),
        ([START, START], "must be a Step"),
        ([b"\xff\xff"], "not a vlnse.v1.Request"),
    ],
)
def test_requests_out_of_place_end_the_stream(server, requests, message):
    with raw_stream(server.address) as (send, call), pytest.raises(grpc.RpcError, match=message):
        for request in requests:
            send(request)
        list(call)
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_repeated_number_replaces_the_step_and_a_skipped_one_is_refused(server):
    with raw_stream(server.address) as (send, call):
        send(START)
        for tag, number in enumerate([1, 1, 3, 0, 1]):
            send(encode_step(with_door(), number, tag))
        _, first, again, skipped, following, stale = (next_answer(call) for _ in range(6))
    assert first.decision.scores == again.decision.scores != following.decision.scores
    assert (following.decision.number, following.decision.tag) == (2, 3)
    assert all("out of order" in reply.refusal.message for reply in (skipped, stale))


NUMBERS = st.floats(-1, 1) | st.floats()
COUNTS = st.integers(0, 3) | st.integers(0, 2**32 - 1)
FEATURES = st.binary(min_size=128, max_size=128) | st.binary(max_size=130)
STARTS = st.builds(
    wire.Start,
    instruction=st.text(),
    truncate=st.booleans(),
    max_moves=COUNTS,
    attention=st.booleans(),
    replay=st.none() | st.builds(wire.Replay, features_identity=st.just('{"width": 32}') | st.text()),
).map(lambda start: wire.Request(start=start).SerializeToString())
CANDIDATES = st.builds(wire.Candidate, id=st.text(max_size=2), heading=NUMBERS, features=FEATURES)
STEPS = st.builds(
    wire.Step,
    number=COUNTS,
    observation=st.builds(wire.Observation, heading=NUMBERS, candidates=st.lists(CANDIDATES, max_size=3)),
).map(lambda step: wire.Request(step=step).SerializeToString())
MANGLED = st.tuples(STARTS | STEPS, st.integers(0, 60), st.binary(max_size=4)).map(
    lambda parts: parts[0][: parts[1]] + parts[2] + parts[0][parts[1] + 1 :]
)


def test_malformed_requests_never_crash_or_hang_the_server(server, client, ensemble):
    @settings(derandomize=True, deadline=None, max_examples=120, database=None)
    @given(
        st.just(START) | STARTS | MANGLED,
        st.lists(STEPS, max_size=4),
        st.lists(MANGLED | st.binary(), max_size=2),
    )
    def attack(first, steps, rest):
        with raw_stream(server.address) as (send, call):
            for request in (first, *steps, *rest, None):
                send(request)
            try:
                for reply in call:
                    assert np.isfinite(reply.decision.scores).all()
            except grpc.RpcError:
                assert call.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)

    script = make_script(2, steps=2)
    with client.episode(script.text) as bystander:
        decisions = [bystander.step(script.observations[0])]
        attack()
        decisions.append(bystander.step(script.observations[1]))
        assert bystander.replays == 0
    assert_scores(decisions, expected_scores(ensemble, script))
    assert_scores(play(client, script), expected_scores(ensemble, script))
    assert not server.events("internal_error") + server.events("batch_failed")


def test_the_server_refuses_to_start_with_the_cause(server, bundle, tmp_path):
    def start(*flags, bundle=bundle):
        return refusal("vlnse-server", "--bundle", bundle, "--port", 0, *flags, timeout=120)

    damaged = shutil.copytree(bundle, tmp_path / "damaged")
    (damaged / "member-1" / "step.onnx").write_bytes(b"cut off")
    assert "step.onnx does not match its checksum" in start(bundle=damaged)
    assert "--bundle was given 2 times" in start("--bundle", damaged)
    assert "already in use" in start("--port", port_of(server.address), "--host", "localhost")
    assert "--metrics-port" in start("--metrics-port", port_of(server.metrics_address))
    assert "will not fit" in start("--memory-mb", 50)
    if server.events("ready")[0]["provider"] == "CPUExecutionProvider":
        assert "--device cuda was asked for, but" in start("--device", "cuda")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("走过沙发然后停下", "'走'"),
        ("Пройдите мимо дивана", "'дивана'"),
        ("🚪 🛋 🛑", "'🚪'"),
        ("xqzt wvbn plmk", "'xqzt', 'wvbn', 'plmk'"),
        ("\u200b\u200b", "has no words"),
    ],
)
def test_an_instruction_that_the_members_cannot_read_is_refused_with_its_words(client, text, named):
    with pytest.raises(InvalidInput, match=named):
        client.episode(text)
    with client.episode(text, allow_unfamiliar=True) as episode:
        assert named in episode.unfamiliar


def test_a_few_unknown_words_are_listed(client):
    with client.episode("Walk past the Ottoman, and stop by the aquarium.") as episode:
        assert (episode.unknown_words, episode.unfamiliar) == (["Ottoman", "aquarium"], None)


def test_features_far_off_the_members_scale_are_refused_and_the_load_tester_keeps_to_it(tmp_path):
    features = FeatureIdentity(width=32, scale=FeatureScale(typical=0.01, largest=0.02))
    export_members([replace(make_member(), features=features)], "sum", bundle := tmp_path / "bundle", {})
    usual = np.full(32, 0.01)
    with serving(bundle) as server, Client(server.address) as client, client.episode("go") as episode:
        for factor in (21, 255, 1e6, 1e30):
            around = Observation(0, 0, [replace(DOOR, features=usual)], np.tile(factor * usual, (36, 1)))
            for seen in (with_door(features=factor * usual), around):
                with pytest.raises(InvalidInput, match="not on the members' scale"):
                    episode.step(seen)
        for factor in (0, 1, 19):
            episode.step(with_door(features=factor * usual))
        [seen, *_] = synthetic_walk(client.describe(), 4)
        assert np.sqrt(np.mean(np.square([each.features for each in seen.candidates]))) == pytest.approx(
            0.01, 0.2
        )
        episode.step(seen)


def piece(total, data):
    return wire.Request(piece=wire.Piece(request_bytes=total, data=data)).SerializeToString()


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([piece(5 * 2**20, b"a")], "larger than max"),
        ([encode_step(with_door(features=np.ones(2**21)), 1, 1)], "larger than max"),
        ([piece(10**6, bytes(10**5))], "first piece"),
        ([piece(4, b"ab"), piece(0, b"abc")], "announced 4"),
        ([piece(4, b"ab"), START], "must follow each other"),
        ([piece(len(piece(1, b"a")), piece(1, b"a"))], "must be a Step"),
    ],
    ids=range(6),
)
def test_bad_pieces_and_oversized_requests_end_the_stream_and_keep_no_memory(server, requests, message):
    with raw_stream(server.address) as (send, call), pytest.raises(grpc.RpcError, match=message):
        for request in (START, *requests):
            send(request)
        list(call)
    assert server.metrics()["vlnse_request_memory_bytes"] == 0
