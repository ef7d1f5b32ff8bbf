import os
import signal
import subprocess
import time

import pytest

import vlnse
from benchmarks.servers import load
from tests.commands import command_line, refusal, run, run_json
from tests.servers import serving, wait_until
from tests.serving.episodes import free_port
from vlnse_client.load import run as load_run
from vlnse_client.load.traffic import LoadSettings

BRIEF = ("--duration", 1, "--warmup", 0.3)


def test_describe(server):
    assert "prevalent-1 (prevalent)" in run("vlnse-client", "describe", server.address).stdout
    assert "Cannot connect" in refusal("vlnse-client", "describe", f"127.0.0.1:{free_port()}")


def test_load_at_fixed_concurrency_on_several_processes(server):
    before = server.metrics()["vlnse_step_seconds_count"]
    report = load(server.address, "--concurrency", 3, "--processes", 2, "--think", 0.05, *BRIEF)
    assert (report["status"], report["errors"], report["processes"]) == (0, {}, 2)
    assert 0 < report["steps_per_s"] <= 3 / 0.05 + 3
    assert report["steps_per_s"] <= server.metrics()["vlnse_step_seconds_count"] - before
    assert 0 < report["step_ms"]["p50"] <= report["step_ms"]["p95"] <= report["step_ms"]["p99"]


def test_load_counts_latency_from_when_a_start_was_due(server):
    """The tester itself is paused. One that timed from the sending would see nothing amiss."""
    before = server.metrics()["vlnse_start_seconds_count"]
    command = command_line("vlnse-client", "load", server.address)
    flags = ["--rate", "40", "--steps", "1", "--duration", "2", "--warmup", "0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as tester:
        wait_until(lambda: server.metrics()["vlnse_start_seconds_count"] > before)
        tester.send_signal(signal.SIGSTOP)
        time.sleep(1)
        tester.send_signal(signal.SIGCONT)
        table = {line.split()[0]: line.split()[1:] for line in tester.stdout}
    assert 25 < float(table["offered"][0]) < 55
    assert float(table["start"][1]) > 500


def test_load_reports_errors_by_cause_and_fails(server):
    report = load(server.address, "--rate", 20, "--candidates", 65, *BRIEF)
    assert (report["status"], list(report["errors"]), report["steps_per_s"]) == (1, ["invalid_input"], 0)
    assert "--concurrency, --rate or --sweep" in refusal("vlnse-client", "load", server.address)


def test_the_sweep_closes_in_on_the_highest_rate(monkeypatch):
    def measure(settings, _):
        latency = {"p99": 10 if settings.rate <= 37 else 500}
        return {"rate": settings.rate, "errors": {}, "start_ms": latency, "step_ms": {"p99": 1}}

    monkeypatch.setattr(load_run, "measure", measure)
    for first in (1, 200):
        assert 37 / 1.1 <= load_run.sweep(LoadSettings("", rate=first), 1, 100, id)["best_rate"] <= 37
    assert load_run.sweep(LoadSettings("", rate=8), 1, 5, id)["best_rate"] is None


def test_the_sweep_stops_where_a_server_starts_refusing(bundle):
    with serving(bundle, "--max-episodes", 6) as server:
        flags = ("--rate", 32, "--steps", 1, "--think", 0.1, "--duration", 0.4, "--warmup", 0)
        report = load(server.address, "--sweep", 5000, *flags)
    refused = [trial["rate"] for trial in report["trials"] if trial["errors"]]
    assert report["status"] == 0 and report["best_rate"] < min(refused) <= 1.1 * report["best_rate"]


@pytest.mark.parametrize("command", ["vlnse", "vlnse-server", "vlnse-client"])
def test_every_command_has_the_same_version(command):
    assert run(command, "--version").stdout == f"{vlnse.__version__}\n"


def test_server_options_come_from_the_environment_but_the_clients_insecure_does_not(bundle, tmp_path):
    env = os.environ | {"VLNSE_MAX_EPISODES": "7", "VLNSE_MAX_QUEUE": "5", "VLNSE_VERSION": "1"}
    env["VLNSE_BUNDLE"] = str(absent := tmp_path / "no such bundle")
    with serving(bundle, "--max-queue", 3, env=env) as server:
        limits = run_json("vlnse-client", "describe", server.address)["limits"]
    assert (limits["max_episodes"], limits["max_queue"]) == (7, 3)
    # The bundle does not exist, so these could not listen.
    env["VLNSE_HOST"] = "0.0.0.0"
    assert "no authentication" in refusal("vlnse-server", env=env | {"VLNSE_INSECURE": "1"})
    assert f"{absent} is not a bundle" in refusal("vlnse-server", env=env | {"VLNSE_SERVER_INSECURE": "1"})
