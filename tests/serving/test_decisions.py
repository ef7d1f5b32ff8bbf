import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers import serving, wait_until
from tests.serving.episodes import assert_scores, expected_scores, health, make_script, play
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import read_manifest
from vlnse_client import AsyncClient, Candidate, Client, InvalidInput, Observation, UsageError
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import encode_step


def test_threads_share_a_client(client, ensemble):
    scripts = [make_script(seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for script, decisions in zip(scripts, pool.map(lambda s: play(client, s), scripts), strict=True):
            assert_scores(decisions, expected_scores(ensemble, script))


def test_episodes_share_batches_and_keep_their_own_scores(server, ensemble):
    scripts = [make_script(seed, steps=2 + seed % 6) for seed in range(48)]

    async def play_all():
        async def one(script):
            async with client.episode(script.text) as episode:
                return [await episode.step(seen) for seen in script.observations]

        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*map(one, scripts))

    played = asyncio.run(play_all())
    assert max(decision.batch_size for decisions in played for decision in decisions) > 1
    for script, decisions in zip(scripts, played, strict=True):
        assert_scores(decisions, expected_scores(ensemble, script))


def test_a_decision_says_what_an_operator_needs(client, bundle):
    script = make_script(1, steps=12)
    for seen, decision in zip(script.observations, play(client, script, attention=True), strict=True):
        best = decision.scores.argmax()
        assert decision.choice == best
        assert decision.candidate == [*(each.id for each in seen.candidates), None][best]
        assert decision.stop == (decision.candidate is None) == (decision.stop_reason == "chosen")
        np.testing.assert_allclose(decision.member_scores.sum(0), decision.scores, atol=1e-6)
        assert decision.agreement == (decision.member_scores.argmax(1) == best).mean()
        assert decision.margin == pytest.approx(np.diff(np.sort(decision.scores))[-1], abs=1e-6)
        assert decision.bundle == read_manifest(bundle).id
        assert 0 < decision.queue_seconds + decision.compute_seconds < decision.total_seconds
        assert [word for word, _ in decision.attention] == script.text.split()
        assert sum(weight for _, weight in decision.attention) == pytest.approx(1, abs=1e-4)
    assert play(client, script)[0].attention is None


def test_no_candidates_means_stop(client):
    with client.episode("stop") as episode:
        decision = episode.step(Observation(0, 0, []))
    assert (decision.stop, decision.candidate, decision.stop_reason) == (True, None, "no_candidates")
    assert decision.member_scores.shape == (2, 1)
    assert decision.margin == math.inf


def test_past_the_move_limit_the_answer_is_stop_and_the_state_goes_on(client, ensemble):
    script = make_script(2, steps=18)
    for options, moves in (({}, 15), ({"max_moves": 2}, 2)):
        decisions = play(client, script, **options)
        assert [each.stop_reason == "move_limit" for each in decisions] == [False] * moves + [True] * (
            18 - moves
        )
        assert all(each.stop and each.candidate is None for each in decisions[moves:])
        assert_scores(decisions, expected_scores(ensemble, script))


def test_an_endless_episode_keeps_a_bounded_history(client):
    script = make_script(3, steps=1)
    cap = client.describe().limits.max_steps
    with client.episode(script.text) as episode:
        decisions = [episode.step(script.observations[0]) for _ in range(cap + 5)]
        assert (episode.steps, len(episode._history)) == (cap + 5, cap)
    assert decisions[-1].stop_reason == "move_limit"


def test_panoramas_and_growing_state(mixed_bundle):
    script = make_script(4, width=16, panorama=True)
    script = script._replace(observations=script.observations[:1] * 5)
    with serving(mixed_bundle) as server, Client(server.address) as client:
        assert client.describe().needs_panorama
        with client.episode(script.text) as episode:
            with pytest.raises(InvalidInput, match="needs the panorama"):
                episode.step(replace(script.observations[0], panorama=None))
            decisions, held = [], []
            for seen in script.observations:
                decisions.append(episode.step(seen))
                held.append(server.metrics()["vlnse_episode_memory_bytes"])
    assert_scores(decisions, expected_scores(load_bundle(mixed_bundle, "cpu").ensemble, script))
    assert (np.diff(held) > 0).all()


def test_describe_health_and_reflection(server, client, bundle):
    served = client.describe()
    assert served.bundle == read_manifest(bundle).id
    assert [(each.name, each.arch) for each in served.members] == [
        (f"prevalent-{n}", "prevalent") for n in (0, 1)
    ]
    assert (served.feature_width, served.max_moves, served.max_tokens, served.vote) == (32, 15, 80, "sum")
    assert json.loads(served.features_identity)["width"] == 32
    assert served.provider == server.events("ready")[0]["provider"]
    assert server.address.startswith("127.0.0.1:")
    assert health(server.address) == "SERVING"
    with grpc.insecure_channel(server.address) as channel:
        reflected = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol("vlnse.v1.Navigator")
    assert [method.name for method in reflected.service[0].method] == [
        "Describe",
        "ListModels",
        "Navigate",
        "Plan",
        "Understand",
    ]


def test_metrics_count_what_happened(server, client):
    before = server.metrics()
    decisions = play(client, make_script(5))
    with pytest.raises(InvalidInput):
        client.episode(" ")
    after = server.metrics()
    for series, change in {
        'vlnse_episodes_total{kind="new"}': 1,
        "vlnse_start_seconds_count": 1,
        'vlnse_step_seconds_bucket{le="+Inf"}': 5,
        'vlnse_queue_wait_seconds_count{kind="step"}': 5,
        'vlnse_batch_size_bucket{kind="step",le="1.0"}': 5,
        'vlnse_refusals_total{cause="invalid_input"}': 1,
        "vlnse_member_disagreement_sum": sum(1 - each.agreement for each in decisions),
    }.items():
        assert after[series] - before[series] == pytest.approx(change), series
    assert any(name.startswith(f'vlnse_bundle_info{{bundle="{decisions[0].bundle}"') for name in after)


def test_closed_things_say_so_and_a_dropped_episode_frees_its_place(server):
    seen = make_script(6).observations[0]
    with Client(server.address) as client:
        client.episode("stop")  # never closed
        wait_until(lambda: server.metrics()["vlnse_open_episodes"] == 0)
        with client.episode("stop") as ended:
            pass
        with pytest.raises(UsageError, match="episode is closed"):
            ended.step(seen)
        orphan = client.episode("stop")
    for call in (lambda: orphan.step(seen), client.describe, lambda: client.episode("stop")):
        with pytest.raises(UsageError, match="client is closed"):
            call()


ANGLES = st.floats(allow_nan=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.text(max_size=200), ANGLES, ANGLES), max_size=5),
    st.sampled_from([1, 31, 32, 4096]),
    st.sampled_from(["<f4", ">f4", "f8", "f2"]),
    st.integers(0, 2**32 - 1),
    st.booleans(),
)
def test_features_of_any_type_and_layout_are_sent_as_float32(candidates, width, dtype, number, with_panorama):
    views = np.asfortranarray(np.random.default_rng(width).random((36, width)).astype(dtype))
    panorama = views if with_panorama else None
    seen = Observation(
        0.5, -0.25, [Candidate(*each, views[n]) for n, each in enumerate(candidates)], panorama
    )
    expected = wire.Observation(
        heading=0.5, elevation=-0.25, panorama=views.astype("<f4").tobytes() * with_panorama
    )
    for (name, heading, elevation), row in zip(candidates, views.astype("<f4"), strict=False):
        expected.candidates.add(id=name, heading=heading, elevation=elevation, features=row.tobytes())
    step = wire.Request.FromString(encode_step(seen, number, number + 1)).step
    assert step == wire.Step(number=number, tag=number + 1, observation=expected)
