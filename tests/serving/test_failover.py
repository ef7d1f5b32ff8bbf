import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tests.servers import serving, wait_until
from tests.serving.episodes import (
    FAULTY,
    assert_scores,
    expected_scores,
    free_port,
    health,
    make_script,
    port_of,
    start_on,
)
from tests.serving.faulty_server import HANG, NAN, RAISE, SLOW
from tests.serving.relay import relay
from vlnse_client import (
    AsyncClient,
    BundleMismatch,
    Client,
    DeadlineExceeded,
    ModelFailure,
    Unavailable,
    UsageError,
)

SCRIPT = make_script(0, steps=4)
SEEN = SCRIPT.observations


@pytest.fixture(scope="module")
def faulty(bundle):
    with serving(bundle, **FAULTY) as running:
        yield running


@pytest.fixture(scope="module")
def expected(ensemble):
    return expected_scores(ensemble, SCRIPT)


def test_an_episode_outlives_its_server_and_the_callers_buffers(bundle, expected):
    reused = make_script(0, steps=4).observations
    with serving(bundle) as first, Client(first.address) as client, client.episode(SCRIPT.text) as episode:
        decisions = [episode.step(seen) for seen in reused[:2]]
        for candidate in (*reused[0].candidates, *reused[1].candidates):
            candidate.features[:] = np.nan
        first.stop()
        with pytest.raises(DeadlineExceeded):
            episode.step(SEEN[3], timeout=0.3)
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(episode.step, SEEN[2], timeout=120)
            with serving(bundle, "--port", port_of(first.address)) as second:
                decisions += [pending.result(), episode.step(SEEN[3])]
                assert second.metrics()['vlnse_episodes_total{kind="replay"}'] == episode.replays == 1
    assert_scores(decisions, expected)


def test_short_deadlines_still_leave_a_frozen_server_for_a_newer_bundle(server, new_bundle, expected):
    with (
        serving(new_bundle) as victim,
        Client(f"{victim.address}, {server.address}", stall_timeout=2) as client,
    ):
        episode = start_on(victim, client, SCRIPT.text)
        decisions = [episode.step(SEEN[0])]
        victim.process.send_signal(signal.SIGSTOP)
        for _ in range(300):
            with suppress(DeadlineExceeded):
                decisions.append(episode.step(SEEN[1], timeout=0.1))
                break
        decisions += [episode.step(seen) for seen in SEEN[2:]]
        assert decisions[0].bundle != decisions[-1].bundle == episode.bundle == client.describe().bundle
    # From the failover on, it is as if the other weights had had the episode from its start.
    assert_scores(decisions[1:], expected[1:])
    assert np.abs(decisions[0].scores - expected[0]).max() > 0.01


def test_a_replay_respects_pins_and_features(server, new_bundle, mixed_bundle):
    with (
        serving(new_bundle) as victim,
        Client([victim.address, server.address], retries=3) as pinned,
        Client(victim.address) as unpinned,
    ):
        free = unpinned.episode(SCRIPT.text)
        tied = pinned.episode(SCRIPT.text, bundle=free.bundle)
        victim.stop()
        with serving(mixed_bundle, "--port", port_of(victim.address)):
            with pytest.raises(BundleMismatch, match="32 and 16 wide"):
                free.step(SEEN[0])
            with pytest.raises(BundleMismatch, match="pinned"):
                tied.step(SEEN[0])


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_step_whose_reply_was_dropped_is_applied_once(server, expected, lost):
    """The relay stays up and answers pings, so only the silence gives it away."""
    to_drop = [lost]

    def passes(reply):
        return not (reply.decision.number in to_drop and to_drop.pop())

    with relay(server.address, passes) as address, Client(address, stall_timeout=0.5) as client:
        episode = client.episode(SCRIPT.text)
        assert_scores([episode.step(seen) for seen in SEEN], expected)
        assert episode.replays >= 1


def test_a_late_reply_never_answers_the_next_observation(faulty, expected):
    decisions = []
    with Client(faulty.address) as client, client.episode(SCRIPT.text) as episode:
        for seen in SEEN[:2]:
            with pytest.raises(DeadlineExceeded):
                episode.step(replace(SEEN[3], heading=SLOW), timeout=0.05)
            decisions.append(episode.step(seen))
        assert (episode.steps, episode.replays) == (2, 0)
    assert_scores(decisions, expected[:2])


def test_overlapping_steps_raise_and_a_cancelled_one_counts_as_never_sent(faulty, expected):
    async def play():
        async with AsyncClient(faulty.address) as client:
            episode = await client.episode(SCRIPT.text)
            slow = asyncio.create_task(episode.step(replace(SEEN[3], heading=SLOW)))
            await asyncio.sleep(0.05)
            with pytest.raises(UsageError, match="overlap"):
                await episode.step(SEEN[0])
            slow.cancel()
            await asyncio.wait([slow])
            with pytest.raises(DeadlineExceeded):
                await episode.step(replace(SEEN[3], heading=SLOW), timeout=0.05)
            return [await episode.step(seen) for seen in SEEN]

    assert_scores(asyncio.run(play()), expected)


def test_a_slow_server_is_not_taken_for_a_stalled_one(faulty):
    with Client(faulty.address, stall_timeout=2.5) as client, client.episode(SCRIPT.text) as episode:
        assert episode.step(replace(SEEN[0], heading=HANG)).compute_seconds > 2.5
        assert episode.replays == 0


def test_a_client_whose_own_loop_was_held_up_does_not_blame_the_server(server):
    async def play():
        async with (
            AsyncClient(server.address, stall_timeout=2) as client,
            client.episode(SCRIPT.text) as episode,
        ):
            step = asyncio.create_task(episode.step(SEEN[0]))
            await asyncio.sleep(0)  # it now waits for an answer, and its request has not left yet
            time.sleep(2.5)
            await step
            return episode.replays

    assert asyncio.run(play()) == 0


@pytest.mark.parametrize(("cue", "message"), [(RAISE, "raised RuntimeError"), (NAN, "not finite")])
def test_a_batch_that_goes_wrong_fails_only_the_episode_at_fault(faulty, expected, cue, message):
    async def play():
        async with AsyncClient(faulty.address) as client:
            blocker, culprit, *others = [await client.episode(SCRIPT.text) for _ in range(5)]
            blocking = asyncio.create_task(blocker.step(replace(SEEN[0], heading=SLOW)))
            await asyncio.sleep(0.1)  # the rest gather behind it
            failure, *decisions, _ = await asyncio.gather(
                culprit.step(replace(SEEN[0], heading=cue)),
                *(episode.step(SEEN[0]) for episode in others),
                blocking,
                return_exceptions=True,
            )
            assert isinstance(failure, ModelFailure) and message in str(failure)
            return [*decisions, await culprit.step(SEEN[0])]

    assert_scores(asyncio.run(play()), [expected[0]] * 4)
    if cue == RAISE:
        wait_until(lambda: any(event["size"] > 1 for event in faulty.events("batch_failed")))
    assert SCRIPT.text not in "".join(faulty.lines)


def test_a_hung_runtime_fails_health_and_its_episodes_move(server, bundle, expected):
    with (
        serving(bundle, "--hang-seconds", 0.5, **FAULTY) as victim,
        Client([victim.address, server.address]) as client,
        Client(victim.address, retries=0) as culprit,
    ):
        episode = start_on(victim, client, SCRIPT.text)
        decisions = [episode.step(SEEN[0])]
        with pytest.raises(Unavailable, match="hung"):
            culprit.episode("go").step(replace(SEEN[0], heading=HANG))
        assert health(victim.address) == "NOT_SERVING"
        decisions += [episode.step(seen) for seen in SEEN[1:]]
        assert episode.replays == 1
        wait_until(lambda: health(victim.address) == "SERVING")
    assert_scores(decisions, expected)


def test_an_expired_episode_is_replayed(bundle, expected):
    with serving(bundle, "--idle-seconds", 0.3) as server, Client(server.address) as client:
        episode = client.episode(SCRIPT.text)
        decisions = [episode.step(seen) for seen in SEEN[:2]]
        wait_until(lambda: server.metrics()["vlnse_open_episodes"] == 0)
        decisions += [episode.step(seen) for seen in SEEN[2:]]
        assert episode.replays >= 1
        assert server.metrics()['vlnse_refusals_total{cause="idle"}'] >= 1
    assert_scores(decisions, expected)


def test_a_wrong_address_fails_without_waiting_for_the_deadline():
    address, patient = f"127.0.0.1:{free_port()}", {"timeout": 60, "retries": 10_000}

    async def start():
        async with AsyncClient(address, **patient) as client:
            await client.episode("go")

    with Client(address, **patient) as client:
        for call in (client.describe, lambda: client.episode("go"), lambda: asyncio.run(start())):
            with pytest.raises(Unavailable, match=f"Cannot connect to {address}"):
                call()
