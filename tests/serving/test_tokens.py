"""Named tokens: each client's share of a server, and what SIGHUP does to tokens and certificates."""

import asyncio
import random
import shutil
import signal
from contextlib import ExitStack, suppress
from queue import SimpleQueue

import grpc
import pytest

from tests.servers import serving, wait_until
from tests.serving.episodes import assert_scores, expected_scores, make_script, play, point
from vlnse.base.errors import InputError
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused
from vlnse_client import AsyncClient, Client, ServerFull, Unauthenticated, Unavailable
from vlnse_client import navigator_pb2 as wire
from vlnse_client.transport import NAVIGATE
from vlnse_server.admission import CLIENT_RATIO, Admission, Reservation, Share
from vlnse_server.callers import Caller
from vlnse_server.memory import MB
from vlnse_server.security import Security

SCRIPT = make_script(0)


def reread(server, workers=1):
    count = len(server.events("reload"))
    before = len(server.events("security_reread"))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(server.events("security_reread")) >= before + workers, 120)
    wait_until(lambda: len(server.events("reload")) > count, 120)
    return server.events("security_reread")[-1]


@pytest.mark.parametrize("flags", [(), ("--workers", 2)], ids=["one process", "workers"])
@pytest.mark.parametrize("limit", ["", "episodes=6"], ids=["by default", "limited"])
def test_a_client_that_opens_episodes_without_end_costs_another_none(
    bundle, ensemble, tmp_path, flags, limit
):
    (tokens := tmp_path / "tokens").write_text(f"secret-a name=greedy {limit}\nsecret-b name=robot\n")
    expected, held, refusals = expected_scores(ensemble, SCRIPT), [], []

    async def greedy(client, wait):
        while True:
            try:
                held.append(await client.episode("go", wait=wait))
            except ServerFull as error:
                refusals.append(str(error))

    async def robot():
        async with AsyncClient(server.address, token="secret-b") as client:
            for _ in range(10):
                async with client.episode(SCRIPT.text) as episode:
                    assert_scores([await episode.step(seen) for seen in SCRIPT.observations], expected)
                    assert not episode.replays

    async def scene():
        async with AsyncClient(server.address, token="secret-a") as client:
            flood = [asyncio.create_task(greedy(client, wait)) for wait in [False, True] * 4]
            while len(refusals) < 8:
                await asyncio.sleep(0.05)
            await asyncio.gather(*(robot() for _ in range(4)))
            metrics = await asyncio.to_thread(server.metrics)
            assert metrics['vlnse_client_episodes{client="greedy"}'] == len(held) == (6 if limit else 30)
            for each in flood:
                each.cancel()

    with serving(bundle, "--token-file", tokens, "--max-episodes", 40, *flags) as server:
        asyncio.run(scene())
    assert any("this token has its share" in each for each in refusals)
    assert {each["client"] for each in server.events("episode")} >= {"robot"}
    assert "secret-" not in "".join(server.lines)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_one_client_asks_for_another_gets_in_and_all_is_given_back(seed):
    draw = random.Random(seed)
    limits = Limits(max_episodes=draw.choice([40, 1000]), max_queue=draw.choice([20, 256]))

    def wanted(client, megabytes=1, replay=False):
        return Reservation(megabytes * MB, 0.1, replay, shares=(Share(client, None, CLIENT_RATIO),))

    async def scene():
        admission, greedy = Admission(limits, lambda: 500 * MB), []
        for _ in range(600):
            if draw.random() < 0.8 or not greedy:
                greedy.append(wanted("greedy", draw.randint(1, 9), replay=seed % 2 and draw.random() < 0.5))
                with suppress(Refused):
                    admission.admit(greedy[-1], wait=draw.random() < 0.5)
            elif draw.random() < 0.7:
                admission.started(draw.choice(greedy))
            else:
                admission.release(greedy.pop(draw.randrange(len(greedy))))
            admission.admit(robot := wanted("robot"), wait=False)  # which raises if there is no room
            admission.release(robot)
        assert admission.waiting  # so the greedy one did reach its share
        for each in greedy:
            admission.release(each)
        for usage in (admission.total, *admission.usage.values()):
            assert (usage.episodes, usage.nbytes, usage.starting, admission.waiting) == (0, 0, 0, 0)

    asyncio.run(scene())


def test_a_token_sees_and_uses_only_its_models(bundle, new_bundle, tmp_path):
    point(tmp_path / "office.bundle", bundle)
    point(tmp_path / "depot.bundle", new_bundle)
    (tokens := tmp_path / "tokens").write_text("secret-a name=porter models=depot\nsecret-b name=admin\n")
    with serving(tmp_path, "--token-file", tokens) as server:
        with Client(server.address, token_file=tokens) as porter:  # it has one to choose from
            assert porter.models() == [porter.describe().model] == ["depot"]
            episode = porter.episode(SCRIPT.text)
            for name in ("office", "nowhere"):
                with Client(server.address, token="secret-a", model=name) as client:
                    for call in (client.describe, lambda client=client: client.episode("go")):
                        with pytest.raises(Unauthenticated, match="not for the model"):
                            call()
            tokens.write_text("secret-a name=porter models=office\nsecret-b name=admin\n")
            reread(server)
            wait_until(lambda: [each["outcome"] for each in server.events("episode")] == ["forbidden"])
            with pytest.raises(Unauthenticated):
                episode.step(SCRIPT.observations[0])
        with Client(server.address, token="secret-b") as admin:
            assert admin.models() == ["depot", "office"]


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_ends_a_revoked_tokens_streams_and_no_others(bundle, ensemble, tmp_path, workers):
    (tokens := tmp_path / "tokens").write_text("secret-a name=a\nsecret-b name=b\nsecret-c\n")
    start = wire.Request(start=wire.Start(instruction="go")).SerializeToString()
    with serving(bundle, "--token-file", tokens, "--workers", workers) as server, ExitStack() as stack:
        a, b, c, d = (stack.enter_context(Client(server.address, token=f"secret-{x}")) for x in "abcd")
        revoked, kept, last = (each.episode(SCRIPT.text) for each in (a, b, c))
        channel = stack.enter_context(grpc.insecure_channel(server.address))
        stack.callback((requests := SimpleQueue()).put, None)
        silent = channel.stream_stream(NAVIGATE)(
            iter(requests.get, None), metadata=[("authorization", "Bearer secret-a")], timeout=60
        )
        requests.put(start)
        next(silent)

        tokens.write_text("#secret-a name=a\nsecret-b name=b\nsecret-c\nsecret-d\n")
        assert reread(server, workers)["tokens"] == 3
        assert (silent.code(), "revoked" in silent.details()) == (grpc.StatusCode.UNAUTHENTICATED, True)
        with pytest.raises(Unauthenticated):
            revoked.step(SCRIPT.observations[0])
        assert len(play(d, SCRIPT)) == 5

        # A slip of the pen must neither lock everybody out, nor keep in whoever was taken off the list.
        tokens.write_text("secret-b name=b episodes=many\nsecret-d\n")
        assert "line 1" in reread(server, workers)["reason"]
        with pytest.raises(Unauthenticated):
            last.step(SCRIPT.observations[0])
        tokens.unlink()
        assert "Cannot read" in reread(server, workers)["reason"]
        assert_scores([kept.step(seen) for seen in SCRIPT.observations], expected_scores(ensemble, SCRIPT))
        assert not kept.replays

        tokens.write_text("")
        assert reread(server, workers)["tokens"] == 0
        for client in (b, stack.enter_context(Client(server.address))):
            with pytest.raises(Unauthenticated):
                client.describe()


def test_sighup_renews_the_certificate_and_open_episodes_go_on(bundle, pems, tmp_path):
    cert, key = (shutil.copy(pems / f"server.{each}", tmp_path) for each in ("pem", "key"))

    def is_trusted(name):
        with Client(server.address, ca_file=pems / f"{name}.pem") as client, suppress(Unavailable):
            return bool(client.describe())
        return False

    with (
        serving(bundle, "--tls-cert", cert, "--tls-key", key) as server,
        Client(server.address, ca_file=pems / "server.pem") as client,
    ):
        episode = client.episode(SCRIPT.text)
        shutil.copy(pems / "stranger.pem", cert)  # half way through a renewal
        assert "not a PEM certificate and its" in reread(server)["reason"]
        assert is_trusted("server") and not is_trusted("stranger")
        shutil.copy(pems / "stranger.key", key)
        assert reread(server)["reason"] is None
        assert is_trusted("stranger") and not is_trusted("server") and is_trusted("stranger")
        assert episode.step(SCRIPT.observations[0]).options and not episode.replays


def test_a_token_file_as_people_write_it(tmp_path):
    text = (
        "# The fleet\r\n\r\n"
        "  s3#c'ret\tname='Robot 1'  models=office.bundle, depot   episodes=4  # until March\r\n"
        'second name="Robot 1" episodes=4 models=depot,office\r\nplain  # for tests\r\n'
    )
    (tokens := tmp_path / "tokens").write_text(text, "utf-8-sig")
    security, robot = Security(None, tokens), Caller("Robot 1", 4, frozenset(["office", "depot"]))
    found = [security.holder(f"Bearer {each}") for each in ("s3#c'ret", "second", "plain", "#", "name")]
    assert found == [robot, robot, Caller(), None, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("secret robot-1", "without spaces"),
        ("secret model=office name=a", "only name=, episodes= and models="),
        ("secret name=a models=", "no value"),
        ("secret models=office", "needs a name"),
        ("secret name=a episodes=0", "above 0"),
        ("secret name='a", "closing quotation"),
        ("secret name=a\nsecret name=b", "line 2: an earlier line gives this token"),
        ("secret name=a episodes=2\nsecret2 name=a", "line 2: an earlier line gives this name"),
        ("name=a episodes=2", "must begin with the token"),
        ("# secret", "must hold a token"),
    ],
)
def test_a_faulty_token_file_is_refused_without_quoting_it(tmp_path, text, cause):
    (tokens := tmp_path / "tokens").write_text(text)
    with pytest.raises(InputError, match=cause) as error:
        Security(None, tokens)
    assert "secret" not in str(error.value).replace(str(tmp_path), "")
