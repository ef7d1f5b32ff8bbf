"""Builds the Dockerfile with buildah, and runs the image. It needs no container engine and no image registry.

A Debian with the same Python, made by mmdebstrap, stands in for the base image. Isolation is by chroot, which
shares this machine's network, so the server is kept on loopback.
"""

import ast
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.deploy.dockerfile import last
from tests.deploy.support import ROOT, SEEN, compose_arguments, make_secrets, pod, program, succeed
from tests.servers import serving, wait_until
from vlnse_client import Client, VlnseError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DEBIAN = {"python:3.11-slim": "bookworm"}  # the release whose Python is that of a base image
LOOPBACK = ("--host", "127.0.0.1", "--metrics-host", "127.0.0.1")


@dataclass(frozen=True)
class Container:
    runner: list[str]  # runs the command that follows it, as the image's user
    config: dict  # the image's

    @contextmanager
    def serving(self, bundle, *arguments):
        """The server, and its own process id, since buildah passes no signal on."""
        announcing = "sh", "-c", """printf '{"event": "pid", "pid": %s}\\n' $$ >&2; exec "$@" """, "sh"
        command = [*self.runner, *announcing, *self.config["Entrypoint"], *arguments]
        with serving(bundle, *LOOPBACK, program=command) as server:
            pid = server.events("pid")[0]["pid"]
            try:
                yield server, pid
            finally:
                if server.process.poll() is None:
                    os.kill(pid, signal.SIGKILL)

    def run(self, *command):
        # buildah may drop what a command writes just before it exits.
        lingering = "sh", "-c", '"$@"; status=$?; sleep 1; exit $status', "sh"
        return subprocess.run([*self.runner, *lingering, *command], capture_output=True, text=True)

    def health(self, server):
        """The health check's exit status, asked of the port that this server was given."""
        usual = self.config["Entrypoint"][self.config["Entrypoint"].index("--metrics-port") + 1]
        _, *check, script = self.config["Healthcheck"]["Test"]
        assert f"'127.0.0.1', {usual}" in script
        return self.run(*check, script.replace(usual, server.metrics_address.split(":")[1])).returncode


def write_pip_settings(root):
    """Inside, pip uses the index and trusts the certificates that it does here."""
    listed = succeed(sys.executable, "-m", "pip", "config", "list").splitlines()
    pairs = sorted((line.split("=", 1) for line in listed), key=lambda pair: pair[0].startswith(":env:"))
    outside = {name.partition(".")[2]: ast.literal_eval(value) for name, value in pairs}
    settings = {name: outside[name] for name in ("index-url", "trusted-host", "proxy") if name in outside}
    if trusted := outside.get("cert") or ssl.get_default_verify_paths().cafile:
        shutil.copy(trusted, root / "etc/pip.crt")
        settings["cert"] = "/etc/pip.crt"
    lines = [f"{name} = {' '.join(value.split())}\n" for name, value in settings.items()]
    (root / "etc/pip.conf").write_text("".join(["[global]\n", *lines]))


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Its command, with a store of its own that holds the base image."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("building by chroot needs root, on Linux")
    folder, base = tmp_path_factory.mktemp("buildah"), last("FROM")
    store = "--root", f"{folder}/store", "--runroot", f"{folder}/run", "--storage-driver", "vfs"
    buildah, root = [program("buildah"), *store], folder / "debian"
    succeed(program("mmdebstrap"), "--variant=apt", "--include=python3-venv", DEBIAN[base], root)
    succeed("chroot", root, "/usr/bin/python3", "-m", "venv", "/usr/local")  # where the base image has Python
    write_pip_settings(root)
    draft = succeed(*buildah, "from", "scratch").strip()
    succeed(*buildah, "add", draft, root, "/")
    succeed(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", draft)
    succeed(*buildah, "commit", "--rm", "--format", "docker", draft, base)
    yield buildah
    shutil.rmtree(folder)  # gigabytes


@pytest.fixture(scope="module")
def mounts(tmp_path_factory, deployed_bundle):
    """By their paths in the container. All are read-only; the last two stand in for a read-only root."""
    secrets, empty = make_secrets(tmp_path_factory.mktemp("secrets")), tmp_path_factory.mktemp("empty")
    found = {
        f"{folder}/{name}": secrets / name
        for folder in ("/secrets", "/run/secrets")
        for name in ("tls.crt", "tls.key", "token")
    }
    return found | {"/models/best.bundle": deployed_bundle, "/tmp": empty, "/var/tmp": empty}


def build(buildah, mounts, target):
    options = "--format", "docker", "--isolation", "chroot", "--pull-never"
    succeed(*buildah, "bud", *options, "--target", target, "--tag", target, ROOT)
    config = json.loads(succeed(*buildah, "inspect", "--type", "image", target))["Docker"]["config"]
    name = succeed(*buildah, "from", "--pull-never", target).strip()
    volumes = [f"--volume={source}:{inside}:ro" for inside, source in mounts.items()]
    return Container([*buildah, "run", "--isolation", "chroot", *volumes, name, "--"], config)


@pytest.fixture(scope="module")
def cpu(buildah, mounts):
    return build(buildah, mounts, "cpu")


def test_it_runs_as_a_user_that_has_nowhere_to_write(cpu):
    assert cpu.run("id", "-u").stdout == "10001\n"
    virtual = "-path /proc -o -path /dev -o -path /sys"
    found = cpu.run("sh", "-c", f"find / \\( {virtual} \\) -prune -o -type d -writable -print").stdout
    assert found.split() == ["/run/lock"]  # which Debian opens to all


def test_it_has_our_server_and_nothing_for_training(cpu):
    assert cpu.run("python", "-c", "import vlnse.runtimes.bound_backend").returncode == 0  # for CUDA
    assert (
        "needs torch" in cpu.run("env", "-u", "VLNSE_BUNDLE", "vlnse-server", "--ensemble", "a.json").stderr
    )
    for module in ("torch", "transformers", "scipy", "matplotlib"):
        assert f"No module named '{module}'" in cpu.run("python", "-c", f"import {module}").stderr


@pytest.mark.parametrize(
    "arguments", [compose_arguments(), pod()["containers"][0]["args"]], ids=["compose", "pod"]
)
def test_it_serves_with_tls_and_a_token_and_is_healthy_until_it_drains(cpu, mounts, arguments):
    [named] = [word for word in arguments if word.startswith("--bundle=")]  # `serving` gives it again
    others = [word for word in arguments if word != named]
    trust = {"ca_file": mounts["/secrets/tls.crt"]}
    with cpu.serving(named.partition("=")[2], *others) as (server, pid):
        assert cpu.health(server) == 0
        with Client(server.address, **trust) as stranger, pytest.raises(VlnseError, match="token"):
            stranger.describe()

        client = Client(server.address, token_file=mounts["/secrets/token"], **trust)
        with client, client.episode("Pass the sofa and stop.") as episode:
            assert episode.step(SEEN).member_scores.shape == (3, 3)
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: server.events("draining"))
            assert cpu.health(server) == 1
            episode.step(SEEN)
            assert (episode.steps, episode.replays) == (2, 0)
        assert server.process.wait(30) == 0


def test_it_will_not_start_without_authentication(cpu):
    # With no bundle, it could not listen even if this guard failed.
    result = cpu.run(*cpu.config["Entrypoint"], "--bundle", "/models/absent")
    assert result.returncode != 0
    assert "no authentication" in result.stderr


def test_the_cuda_image_has_its_libraries_and_will_not_start_without_a_gpu(buildah, mounts):
    cuda = build(buildah, mounts, "cuda")
    loading = "import onnxruntime; onnxruntime.preload_dlls(); print(open('/proc/self/maps').read())"
    loaded = cuda.run("python", "-c", loading).stdout
    assert all(name in loaded for name in ("libcudart.so", "libcublas.so", "libcudnn.so"))
    hidden = "env", "CUDA_VISIBLE_DEVICES=", "timeout", "120"
    result = cuda.run(*hidden, *cuda.config["Entrypoint"], *LOOPBACK, "--port", "0", "--metrics-port", "0")
    assert result.returncode == 1
    assert "--device cuda was asked for" in result.stderr
