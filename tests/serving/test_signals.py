import json
import shutil
import socket
from urllib.error import HTTPError

import pytest

from tests.servers import serving, wait_until
from tests.serving.episodes import assert_scores, expected_scores, health, make_script, point, port_of, reload
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse_client import Client, Unavailable

SCRIPT = make_script(0)


def accepts_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port_of(address)))) == 0


def test_sigterm_drains_and_exits(bundle, ensemble):
    with serving(bundle) as server, Client(server.address, retries=1) as client:
        with client.episode(SCRIPT.text) as episode:
            server.process.terminate()
            wait_until(lambda: health(server.address) == "NOT_SERVING")
            with pytest.raises(HTTPError, match="503"):
                server.get("/ready")
            with pytest.raises(Unavailable, match="shutting down"):
                client.episode("go")
            wait_until(lambda: not accepts_connections(server.address))
            decisions = [episode.step(seen) for seen in SCRIPT.observations]
        assert server.process.wait(60) == 0
    assert_scores(decisions, expected_scores(ensemble, SCRIPT))
    events = [json.loads(line)["event"] for line in server.lines]
    assert list(dict.fromkeys(events)) == ["ready", "draining", "refused", "episode", "stopped"]


def test_a_drain_does_not_wait_for_ever(bundle):
    with (
        serving(bundle, "--drain-seconds", 0.2) as server,
        Client(server.address) as client,
        client.episode("go"),
    ):
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert server.events("stopped")[0]["episodes_cut_off"] == 1


def test_sighup_switches_bundles_and_frees_the_old_one(bundle, mixed_bundle, ensemble, tmp_path):
    old, new = read_manifest(bundle).id, read_manifest(mixed_bundle).id
    link = point(tmp_path / "live", bundle)
    with serving(link) as server, Client(server.address) as client:
        assert reload(server)["result"] == "unchanged"
        with client.episode(SCRIPT.text) as episode:
            decisions = [episode.step(SCRIPT.observations[0])]
            point(link, mixed_bundle)
            assert reload(server)["bundle"] == client.describe().bundle == new
            seen = make_script(1, width=16, panorama=True).observations[0]
            assert client.episode("go").step(seen).bundle == new
            decisions += [episode.step(seen) for seen in SCRIPT.observations[1:]]
            assert server.metrics()["vlnse_loaded_bundles"] == 2
        wait_until(lambda: server.events("unloaded"))
        assert server.events("unloaded")[0]["bundle"] == old
        assert server.metrics()["vlnse_loaded_bundles"] == 1
    assert {decision.bundle for decision in decisions} == {old}
    assert_scores(decisions, expected_scores(ensemble, SCRIPT))


def test_a_bad_or_oversized_bundle_leaves_the_old_one_serving(bundle, twin_bundle, tmp_path):
    damaged, huge = (shutil.copytree(twin_bundle, tmp_path / name) for name in ("damaged", "huge"))
    (damaged / "member-0" / "encode.onnx").write_bytes(b"cut off")
    (huge / MANIFEST).unlink()
    with (huge / "ballast").open("wb") as file:
        file.truncate(300 * 2**20)
    write_manifest(huge, read_manifest(twin_bundle).ensemble, {})

    link = point(tmp_path / "live", bundle)
    with serving(link, "--memory-mb", 400, "--device", "cpu") as server, Client(server.address) as client:
        before = client.describe()
        for bad, reason in (
            (damaged, "checksum"),
            (huge, "will not fit"),
            (tmp_path / "gone", "not a bundle"),
        ):
            point(link, bad)
            assert reason in reload(server)["reason"]
            assert client.episode("go").step(SCRIPT.observations[0]).bundle == before.bundle
        assert client.describe() == before
        assert server.metrics()['vlnse_reloads_total{result="failed"}'] == 3
