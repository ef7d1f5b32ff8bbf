"""Seeded episodes, their right scores, and ways to talk to a server without our client."""

import signal
import socket
import sys
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.members import WORDS
from tests.servers import wait_until
from vlnse.world import observation as engine
from vlnse_client import Candidate, Observation
from vlnse_client import navigator_pb2 as wire
from vlnse_client.transport import NAVIGATE

FAULTY = {"program": [sys.executable, "-m", "tests.serving.faulty_server"]}
START = wire.Request(start=wire.Start(instruction="walk past the sofa")).SerializeToString()


class Script(NamedTuple):
    text: str
    observations: list[Observation]


def make_script(seed, steps=5, width=32, panorama=False):
    random = np.random.default_rng(seed)

    def observe():
        candidates = [
            Candidate(f"c{index}", random.uniform(-3, 3), random.uniform(-1, 1), random.random(width, "f4"))
            for index in range(random.integers(1, 7))
        ]
        around = random.random((36, width), "f4") if panorama else None
        return Observation(random.uniform(0, 6), random.uniform(-0.5, 0.5), candidates, around)

    text = " ".join(random.choice(WORDS.split(), random.integers(3, 40)))
    return Script(text, [observe() for _ in range(steps)])


def expected_scores(ensemble, script):
    """From the engine in this process, one episode alone."""
    [state] = ensemble.start([ensemble.tokenize(script.text, False)])
    scores = []
    for seen in script.observations:
        columns = [
            np.array([getattr(each, name) for each in seen.candidates])
            for name in ("features", "heading", "elevation")
        ]
        [outcome] = ensemble.step(
            [state],
            [
                engine.Observation(
                    seen.heading, seen.elevation, [c.id for c in seen.candidates], *columns, seen.panorama
                )
            ],
        )
        state = outcome.state
        scores.append(outcome.scores)
    return scores


def assert_scores(decisions, expected):
    assert len(decisions) == len(expected)
    for decision, scores in zip(decisions, expected, strict=True):
        np.testing.assert_allclose(decision.scores, scores, rtol=0, atol=1e-5)


def play(client, script, **options):
    with client.episode(script.text, **options) as episode:
        return [episode.step(seen) for seen in script.observations]


@contextmanager
def raw_stream(address):
    """Yields a function that sends bytes (None ends the requests), and the call that gives replies."""
    requests = SimpleQueue()
    with grpc.insecure_channel(address) as channel:
        method = channel.stream_stream(NAVIGATE, response_deserializer=wire.Reply.FromString)
        try:
            yield requests.put, method(iter(requests.get, None), timeout=60)
        finally:
            requests.put(None)


def next_answer(call):
    return next(reply for reply in call if not reply.HasField("working"))


def health(address):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def reload(server):
    count = len(server.events("reload"))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(server.events("reload")) > count, 120)
    return server.events("reload")[-1]


def start_on(victim, client, text, **options):
    """Addresses take turns, so one of two episodes lands on the victim."""
    for _ in range(2):
        episode = client.episode(text, **options)
        if episode._stream.address == victim.address:
            return episode
        episode.close()
    raise AssertionError("the client does not use every address")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def port_of(address):
    return address.rpartition(":")[2]


def point(link, bundle):
    """Make the path that a server loads lead to this bundle."""
    link.unlink(missing_ok=True)
    link.symlink_to(bundle)
    return link
