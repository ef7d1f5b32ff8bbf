"""The dashboard's and the alerts' queries, asked of a real Prometheus that scrapes a real server."""

import json
import math
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.deploy.support import DEPLOY, SEEN, program, read_yaml, succeed
from tests.servers import serving, wait_until
from vlnse_client import Client, ServerFull

PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
RULES = read_yaml("prometheus/alerts.yaml")["groups"][0]["rules"]
# What the traffic below cannot be relied on to raise above zero at a scrape.
MAY_BE_ZERO = {"Recordings lost", "Hung replicas", "Queue depth", "Errors", "in line"}


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
            return json.load(reply)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def has(self, query):
        with suppress(URLError):  # it is still starting
            return bool(self.values(query))


@contextmanager
def scraping(server, folder):
    """The shipped configuration, hurried, and with this server as its only target."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [server.metrics_address]}]
    (folder / "config.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program("prometheus"), "--config.file=config.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield Prometheus(address)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def prometheus(deployed_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    link = folder / "current"
    link.symlink_to(deployed_bundle)
    with (
        serving(link, "--max-episodes", 1) as server,
        scraping(server, folder) as prometheus,
        Client(server.address) as client,
    ):
        wait_until(lambda: prometheus.has("up == 1"), 90)  # a rate needs a sample from before the traffic
        with client.episode("Pass the sofa and stop.") as episode:
            for _ in range(10):
                episode.step(SEEN)
            with pytest.raises(ServerFull):
                client.episode("Wait.")
            link.unlink()
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: prometheus.has('vlnse_reloads_total{result="failed"} == 1'), 60)
            yield prometheus


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_shows_the_traffic(prometheus, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        query = target["expr"].replace("$__rate_interval", "10m").replace("$instance", ".+")
        values = prometheus.values(query)
        assert values and all(map(math.isfinite, values)), query
        assert max(values) > 0 or MAY_BE_ZERO & {panel["title"], target["legendFormat"]}, query
        for series in prometheus.get("query", query=query)["result"]:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(series["metric"])


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_names_only_series_that_the_server_has(prometheus, rule):
    """promtool's cases invent their series, so they would not notice a renamed metric or cause."""
    selectors = re.findall(r"\w+{[^}]*}", rule["expr"])
    assert selectors
    for selector in selectors:
        causes = re.search(r'cause=~"(.*?)"', selector)
        assert len(prometheus.values(selector)) >= (len(causes[1].split("|")) if causes else 1), selector


def test_a_real_failed_reload_fires_its_alert_and_no_other(prometheus):
    wait_until(lambda: prometheus.has('ALERTS{alertname="VlnseReloadFailed"}'))
    [group] = prometheus.get("rules")["groups"]
    assert [rule["name"] for rule in group["rules"] if rule["state"] == "firing"] == ["VlnseReloadFailed"]
    assert [rule["name"] for rule in group["rules"] if rule["health"] == "err"] == []


def test_promtool_accepts_the_configuration_and_passes_the_cases():
    succeed(program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml")
    succeed(program("promtool"), "test", "rules", DEPLOY / "prometheus/alerts.test.yaml")


def test_every_alert_has_a_case_that_fires_and_one_that_is_quiet():
    cases = [
        case for test in read_yaml("prometheus/alerts.test.yaml")["tests"] for case in test["alert_rule_test"]
    ]
    covered = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}
