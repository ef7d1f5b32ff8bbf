"""A setting that is not understood never picks the unsafe side."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.commands import refusal
from tests.servers import serving
from tests.serving.episodes import make_script, play
from vlnse.base.errors import InputError
from vlnse_client import Client, InvalidInput, Unavailable, UsageError
from vlnse_server.recording import recording_into

ON = ["1", "on", "ON", "true", "Yes", "y", "enabled", " on\r", '"true"']
OFF = ["0", "off", "Off", "false", "no", "none", "disabled", "", " ", "'off'"]


def test_the_ready_line_says_whether_the_server_records(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        serving(bundle, env=os.environ | {"VLNSE_RECORD": "off"}) as server,
        Client(server.address) as client,
    ):
        play(client, make_script(0))
        assert list(tmp_path.iterdir()) == [] and server.events("ready")[0]["record"] is None
    with serving(bundle, "--record-pictures", env=os.environ | {"VLNSE_RECORD": "./off"}) as server:
        [ready] = server.events("ready")
    assert (Path(ready["record"]), ready["record_pictures"]) == (tmp_path / "off", True)


def test_no_switch_is_taken_for_the_folder_to_record_into():
    assert [recording_into(word, 1, False) for word in OFF] == [None] * len(OFF)
    for word in ON:
        with pytest.raises(InputError, match="Give a path"):
            recording_into(word, 1, False)


def test_the_server_refuses_what_it_does_not_understand(tmp_path):
    """The bundle does not exist, so none of these could listen."""
    cases = {
        ("VLNSE_TLS", "on"): "needs --tls-cert",
        ("VLNSE_TLS", "required"): "neither on nor off",
        ("VLNSE_TOKEN", ""): "is empty",
        ("VLNSE_TOKEN", "on"): "not a switch",
        ("VLNSE_TOKEN_FILE", ""): "is empty",
        ("VLNSE_CLIENT_CA", ""): "is empty",
        ("VLNSE_TLS_CERT", ""): "is empty",
        ("VLNSE_METRICS_HOST", "0"): "takes an address",
        ("VLNSE_SERVER_INSECURE", "nope"): "valid boolean",
        ("VLNSE_RECORD_PICTURES", "nope"): "valid boolean",
        ("VLNSE_HANG_SECONDS", "nan"): "--hang-seconds",
    }
    for (name, value), message in cases.items():
        assert message in refusal(
            "vlnse-server", "--bundle", tmp_path / "none", env=os.environ | {name: value}
        )


def test_a_client_that_is_told_to_use_tls_never_speaks_plain_text(server, monkeypatch):
    for word in (*ON, *OFF):
        monkeypatch.setenv("VLNSE_TLS", word)
        with Client(server.address) as client, pytest.raises(Unavailable) if word in ON else nullcontext():
            client.describe()
    monkeypatch.setenv("VLNSE_TLS", "strict")
    with pytest.raises(UsageError, match="VLNSE_TLS is 'strict'"):
        Client(server.address)
    with pytest.raises(UsageError, match="Give only one"):
        Client(server.address, tls=False, ca_file="ca.pem")


def test_text_that_says_no_allows_nothing(client, monkeypatch):
    for word in ("false", "0", "nope"):
        with pytest.raises(UsageError):
            Client(
                "robot.invalid:1", token="secret", insecure=word
            )  # a client connects only on its first call
        with pytest.raises((InvalidInput, UsageError)):
            client.episode("go " * 100, truncate=word)
        with pytest.raises((InvalidInput, UsageError)):
            client.episode("поверните налево", allow_unfamiliar=word)
        with monkeypatch.context() as patch, pytest.raises(UsageError):
            patch.setenv("VLNSE_INSECURE", word)
            Client("robot.invalid:1", token="secret")
