"""The compose file and the Kubernetes manifests: valid, closed by default, and timed to suit the server."""

import json
import os
import shutil
import ssl
import stat
import subprocess

import kubernetes_validate
import pytest

from tests.deploy.dockerfile import entrypoint
from tests.deploy.support import DEPLOY, make_secrets, pod, program, read_yaml, succeed
from vlnse.protocol.limits import Limits

MANIFESTS = {path.stem: read_yaml(path) for path in sorted((DEPLOY / "kubernetes").iterdir())}
METRICS_PORT = int(entrypoint()[entrypoint().index("--metrics-port") + 1])


def test_compose_accepts_the_file_and_publishes_only_on_loopback(tmp_path):
    compose = program("docker-compose")
    # No engine is needed, and none must be reached.
    env = {"PATH": os.defpath, "DOCKER_HOST": f"unix://{tmp_path}/none", "HOME": str(tmp_path)}
    if succeed(compose, "version", "--short", env=env).startswith("1."):
        pytest.skip("docker-compose is older than version 2")
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets", ".env"))
    make_secrets(folder)
    command = [compose, "-f", folder / "compose.yaml", "--profile=monitoring", "config", "--format=json"]
    assert "VLNSE_MODELS" in subprocess.run(command, env=env, capture_output=True, text=True).stderr

    config = json.loads(succeed(*command, env=env | {"VLNSE_MODELS": str(tmp_path)}))
    services = config["services"].values()
    ports = [port for service in services for port in service["ports"]]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert METRICS_PORT not in {port["target"] for port in ports}
    mounted = [
        each["source"] for service in services for each in service["volumes"] if each["type"] == "bind"
    ]
    for path in [*mounted, *(secret["file"] for secret in config["secrets"].values())]:
        assert (folder / path).exists()


def test_prometheus_scrapes_every_replica_of_the_compose_file():
    servers = [name for name, service in read_yaml("compose.yaml")["services"].items() if "build" in service]
    [job] = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{name}:{METRICS_PORT}" for name in servers]}]


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_fits_the_schema_of_kubernetes(name):
    kubernetes_validate.validate(MANIFESTS[name], "1.34", strict=True)


def test_the_manifests_select_the_pods_and_name_their_ports():
    deployment, service, policy, budget = (
        MANIFESTS[name]["spec"] for name in ("deployment", "service", "network-policy", "disruption-budget")
    )
    labels = deployment["template"]["metadata"]["labels"]
    assert service["selector"] == labels
    assert deployment["selector"] == budget["selector"] == policy["podSelector"] == {"matchLabels": labels}

    [container] = pod()["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[port["targetPort"]] for port in service["ports"]] == [50051]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        asked = container[probe]["httpGet"]
        assert (ports[asked["port"]], asked["path"]) == (METRICS_PORT, "/ready")
    open_to_all = [port["port"] for rule in policy["ingress"] if "from" not in rule for port in rule["ports"]]
    assert open_to_all == ["grpc"]


def test_nothing_kills_a_server_that_is_still_draining():
    [container] = pod()["containers"]
    before = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod()["terminationGracePeriodSeconds"] > before + Limits.drain_seconds
    liveness = container["livenessProbe"]
    assert liveness["periodSeconds"] * (liveness["failureThreshold"] - 1) > Limits.drain_seconds
    grace = read_yaml("compose.yaml")["x-server"]["stop_grace_period"]
    assert int(grace.removesuffix("s")) > Limits.drain_seconds


def test_secrets_are_private_name_the_hosts_and_are_never_replaced(tmp_path):
    secrets = make_secrets(tmp_path, "robots.example", "192.0.2.7", "2001:db8::7")
    assert stat.S_IMODE(secrets.stat().st_mode) == 0o700
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(secrets / "tls.crt", secrets / "tls.key")
    names = succeed("openssl", "x509", "-in", secrets / "tls.crt", "-noout", "-ext", "subjectAltName")
    assert "DNS:robots.example, IP Address:192.0.2.7, IP Address:2001:DB8" in names

    token = (secrets / "token").read_text()
    with pytest.raises(AssertionError, match="exists"):
        make_secrets(tmp_path)
    assert (secrets / "token").read_text() == token


def test_a_bad_name_leaves_no_secrets_behind(tmp_path):
    with pytest.raises(AssertionError, match="without ports"):
        make_secrets(tmp_path, "robots.example:50051")
    assert [path.name for path in tmp_path.iterdir()] == ["make-secrets.sh"]
