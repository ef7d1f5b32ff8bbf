import asyncio
import json
import os

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.commands import refusal, run_json
from tests.servers import serving
from tests.serving.episodes import health, make_script, play
from vlnse.base.errors import InputError
from vlnse_client import AsyncClient, Client, InvalidInput, Unauthenticated, Unavailable, UsageError
from vlnse_server.security import configure_security

SCRIPT = make_script(0, steps=1)
TOKEN = "s3cret-for-this-test"


def tls_flags(pems):
    return "--tls-cert", pems / "server.pem", "--tls-key", pems / "server.key"


def test_tokens_over_tls(bundle, pems, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"{TOKEN}\r\nthe-next-one\r\n", encoding="utf-8-sig")
    trust = {"ca_file": pems / "server.pem"}
    with serving(bundle, *tls_flags(pems), "--token-file", tokens, "--log-level", "debug") as server:
        for given in ({"token_file": tokens}, {"token": "the-next-one"}):
            with Client(server.address, **given, **trust) as client:
                assert len(play(client, SCRIPT)) == 1
                with pytest.raises(InvalidInput):
                    client.episode(SCRIPT.text * 30)
        for token in (None, "wrong", TOKEN[:-1]):
            with Client(server.address, token=token, **trust) as client:
                for call in (client.describe, lambda client=client: client.episode("go")):
                    with pytest.raises(Unauthenticated, match="token"):
                        call()
        for untrusting in ({}, {"ca_file": pems / "stranger.pem"}):
            with Client(server.address, token=TOKEN, **untrusting) as client, pytest.raises(Unavailable):
                client.describe()

        async def without_token():
            async with AsyncClient(server.address, **trust) as client:
                for _ in range(20):
                    with pytest.raises(Unauthenticated):
                        await client.episode("go")

        asyncio.run(without_token())
        env = {**os.environ, "VLNSE_TOKEN": TOKEN, "VLNSE_CA_FILE": str(pems / "server.pem")}
        assert run_json("vlnse-client", "describe", server.address, env=env)["feature_width"] == 32
    log = json.dumps([json.loads(line) for line in server.lines])
    assert "unauthenticated" in log
    assert TOKEN[:-1] not in log and SCRIPT.text not in log


def test_mutual_tls(bundle, pems):
    def connect(name):
        own = {"cert_file": pems / f"{name}.pem", "key_file": pems / f"{name}.key"} if name else {}
        return Client(server.address, ca_file=pems / "server.pem", retries=1, **own)

    with serving(bundle, *tls_flags(pems), "--client-ca", pems / "robot.pem") as server:
        with connect("robot") as client:
            assert len(play(client, SCRIPT)) == 1
        for name in (None, "stranger"):
            with connect(name) as client, pytest.raises(Unavailable):
                client.episode("go")


def test_a_token_from_the_environment_guards_all_but_health(bundle):
    with serving(bundle, env={**os.environ, "VLNSE_TOKEN": TOKEN}) as server:
        assert health(server.address) == "SERVING"
        with Client(server.address, token=TOKEN) as client:
            assert len(play(client, SCRIPT)) == 1
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="token"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


def test_open_doors_are_refused(pems, tmp_path):
    """This checks the rule alone. Nothing here listens or connects."""
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "empty").write_text("\n")
    tls = {"cert": pems / "server.pem", "key": pems / "server.key"}
    token, mutual = {"token_file": tmp_path / "token"}, {"client_ca": pems / "robot.pem"}

    def configure(host="0.0.0.0", **given):
        return configure_security(
            host, **{**dict.fromkeys([*tls, *token, *mutual]), "insecure": False, **given}
        )

    for given, message in (
        ({}, "no authentication"),
        ({"host": "::"}, "no authentication"),
        (tls, "no authentication"),
        (token, "plain text"),
        (mutual, "both --tls-cert and --tls-key"),
        ({**tls, "token_file": tmp_path / "empty"}, "must hold a token"),
        ({**tls, **token, "key": pems / "robot.key"}, "not a PEM certificate and its"),
        ({**tls, "client_ca": tmp_path / "token"}, "no PEM certificate"),
    ):
        with pytest.raises(InputError, match=message):
            configure(**given)
    for given in ({**tls, **token}, {**tls, **mutual}, {"insecure": True}, {"host": "::1", **token}):
        assert TOKEN not in repr(configure(**given))

    # The bundle does not exist, so this could not listen even if the rule failed.
    assert "--insecure" in refusal("vlnse-server", "--bundle", tmp_path / "none", "--host", "0.0.0.0")
    with pytest.raises(UsageError, match="plain text"):
        Client("robot.invalid:50051", token=TOKEN)  # a client connects only on its first call
