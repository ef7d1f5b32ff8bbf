"""While replicas serve different bundles, one that refuses an episode does not have the last word."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from tests.servers import serving, wait_until
from tests.serving.episodes import (
    assert_scores,
    expected_scores,
    free_port,
    make_script,
    play,
    port_of,
    start_on,
)
from tests.serving.test_chaos import HAPROXY, haproxy
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse.world.feature_identity import FeatureScale
from vlnse_client import BundleMismatch, Client, DeadlineExceeded, InvalidInput

SHORT = make_script(0, steps=3)
LONG = SHORT._replace(text="go left " * 35)  # 72 tokens
SEEN = SHORT.observations


def scaled(seen, factor):
    return replace(seen, candidates=[replace(c, features=factor * c.features) for c in seen.candidates])


@pytest.fixture(scope="module")
def strict(new_bundle, tmp_path_factory):
    """It takes fewer tokens, smaller features and smaller messages than `server`."""
    path = shutil.copytree(new_bundle, tmp_path_factory.mktemp("strict") / "strict.bundle")
    spec = read_manifest(path).ensemble
    (path / MANIFEST).unlink()
    features = spec.features.model_copy(update={"scale": FeatureScale(typical=0.5, largest=1)})
    write_manifest(path, spec.model_copy(update={"features": features}), {})
    with serving(path, "--max-message-bytes", 4096) as running:
        yield running


def break_stream(episode, first):
    """As when its replica is lost. The replay then tries the address `first` before the others."""
    for address in set(episode._transport.addresses) - {first}:
        episode._transport.shun(address)
    episode._transport._shunned_until[first] = 0
    episode._drop()


LARGE = replace(SEEN[1], panorama=np.zeros((36, 32), "f4"))


@pytest.mark.parametrize(
    "script",
    [
        LONG,
        SHORT._replace(observations=[scaled(SEEN[0], 50), *SEEN[1:]]),
        SHORT._replace(observations=[SEEN[0], scaled(SEEN[1], 50), SEEN[2]]),
        SHORT._replace(observations=[LARGE, *SEEN[1:]]),
        SHORT._replace(observations=[SEEN[0], LARGE, SEEN[2]]),
    ],
    ids=["instruction", "earlier step", "this step", "earlier message", "this message"],
)
def test_a_replay_passes_over_a_stricter_replica(server, strict, ensemble, script):
    def seen_by_strict():
        metrics = strict.metrics()
        return (
            metrics['vlnse_episodes_total{kind="replay"}']
            + metrics['vlnse_refusals_total{cause="invalid_input"}']
        )

    with Client([server.address, strict.address]) as client:
        episode, refused = start_on(server, client, script.text), seen_by_strict()
        decisions = [episode.step(script.observations[0])]
        break_stream(episode, strict.address)
        decisions += map(episode.step, script.observations[1:])
    assert_scores(decisions, expected_scores(ensemble, script))
    wait_until(lambda: seen_by_strict() > refused)


def test_a_new_episode_passes_over_it_too_and_bad_input_is_still_named(server, strict, ensemble):
    with Client([server.address, strict.address, f"127.0.0.1:{free_port()}"]) as client:
        for _ in range(3):
            assert_scores(play(client, LONG), expected_scores(ensemble, LONG))
        with pytest.raises(InvalidInput, match="has 202 tokens"):
            client.episode("go " * 200)
        episode = start_on(server, client, SHORT.text)
        break_stream(episode, strict.address)
        with pytest.raises(InvalidInput, match="degrees"):
            episode.step(replace(SEEN[0], heading=90))
        assert_scores([episode.step(SEEN[0])], expected_scores(ensemble, SHORT)[:1])


def test_where_no_replica_can_take_over_the_error_says_why(bundle, new_bundle, strict):
    with serving(bundle) as old, Client([old.address, strict.address]) as client:
        long, short = client.episode(LONG.text), start_on(old, client, SHORT.text)
        old.stop()
        with pytest.raises(InvalidInput, match="scale"):  # it does not wait for the old bundle to come back
            short.step(scaled(SEEN[0], 50))
        with pytest.raises(DeadlineExceeded, match="trained for 60"):
            long.step(SEEN[0], timeout=1)
        with (
            serving(new_bundle, "--port", port_of(old.address)),
            pytest.raises(BundleMismatch, match="for 60"),
        ):
            long.step(SEEN[0])


@pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")
def test_behind_haproxy_a_replay_reaches_the_busy_replica_that_takes_it(server, strict, ensemble):
    replicas = [server, strict, strict]
    with (
        haproxy([each.address for each in replicas], replicas) as address,
        Client(address) as client,
        ExitStack() as stack,
    ):
        pinned = server.events("ready")[0]["bundle"]
        episodes = [stack.enter_context(client.episode(LONG.text, bundle=pinned)) for _ in range(4)]
        with pytest.raises(InvalidInput, match="202 tokens"):  # HAProxy drops the status that says so
            client.episode("go " * 200)
        episodes[0]._start.bundle = ""
        break_stream(episodes[0], address)
        assert_scores(list(map(episodes[0].step, SEEN)), expected_scores(ensemble, LONG))
