"""The Dockerfile's own commands, run in a clean venv. Only the addresses change: these stay on loopback."""

import shutil
import signal
import stat
import sys

import pytest

from tests.deploy.image import Image, entrypoint, in_context, last, stages
from tests.deploy.support import PROJECT, SEEN, compose_arguments, make_secrets, pod
from tests.servers import serving, wait_until
from vlnse_client import Client, VlnseError

LOOPBACK = ("--host", "127.0.0.1", "--metrics-host", "127.0.0.1")


@pytest.fixture(scope="module")
def image(tmp_path_factory, deployed_bundle):
    if sys.platform != "linux":
        pytest.skip("the image is for Linux")
    root = tmp_path_factory.mktemp("image")
    secrets = make_secrets(root)
    shutil.copytree(secrets, root / "run/secrets")
    shutil.copytree(deployed_bundle, root / "models/best.bundle")
    return Image(root, "cpu")


def test_the_serve_group_is_a_part_of_the_full_list():
    assert set(PROJECT["dependency-groups"]["serve"]) <= set(PROJECT["project"]["dependencies"])


def test_the_image_has_our_server_and_nothing_for_training(image):
    assert image.run("python", "-c", "import vlnse.runtimes.bound_backend").returncode == 0  # for CUDA
    assert (
        "needs torch"
        in image.run("env", "-u", "VLNSE_BUNDLE", "vlnse-server", "--ensemble", "best.json").stderr
    )
    for module in ("torch", "transformers", "scipy", "matplotlib"):
        assert f"No module named '{module}'" in image.run("python", "-c", f"import {module}").stderr
    where = image.run("python", "-c", "import vlnse_server; print(vlnse_server.__file__)").stdout
    assert where.startswith(str(image.bin.parent))


@pytest.mark.parametrize(
    "arguments", [compose_arguments(), pod()["containers"][0]["args"]], ids=["compose", "pod"]
)
def test_it_serves_with_tls_and_a_token_and_is_healthy_until_it_drains(image, arguments, tmp_path):
    [named] = [word for word in arguments if word.startswith("--bundle=")]  # `serving` gives it again
    command = image.command(*(word for word in arguments if word != named))
    bundle = image.place(named).partition("=")[2]
    trust = {"ca_file": image.root / "secrets/tls.crt"}
    env = image.env | dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "VLNSE_CACHE"), str(tmp_path))
    with serving(bundle, *LOOPBACK, program=command, env=env) as server:
        assert image.health(server) == 0
        with Client(server.address, **trust) as stranger, pytest.raises(VlnseError, match="token"):
            stranger.describe()

        client = Client(server.address, token_file=image.root / "secrets/token", **trust)
        with client, client.episode("Pass the sofa and stop.") as episode:
            assert episode.step(SEEN).member_scores.shape == (3, 3)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.events("draining"))
            assert image.health(server) == 1
            episode.step(SEEN)
            assert (episode.steps, episode.replays) == (2, 0)
        assert server.process.wait(30) == 0
    assert list(tmp_path.iterdir()) == []  # the root is read-only in a container


def test_it_will_not_start_without_authentication(image):
    # With no bundle, it could not listen even if this guard failed.
    result = image.run(*image.command("--bundle", "/models/absent"))
    assert result.returncode != 0
    assert "no authentication" in result.stderr


def test_the_images_user_can_read_an_exported_bundle(deployed_bundle, tmp_path):
    usual = tmp_path / "file"
    usual.touch()
    if not usual.stat().st_mode & stat.S_IROTH:
        pytest.skip("this umask keeps every file private")
    paths = [deployed_bundle, *deployed_bundle.rglob("*")]
    assert [path for path in paths if not path.stat().st_mode & stat.S_IROTH] == []


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_target_runs_as_root(target):
    assert int(last("USER", target).split(":")[0]) > 0  # Kubernetes' runAsNonRoot needs a number


def test_cpu_is_the_default_target_and_cuda_starts_the_same_way():
    assert list(stages())[-1] == "cpu"
    assert entrypoint("cuda") == [*entrypoint("cpu"), "--device", "cuda"]


@pytest.mark.parametrize("path", ["deploy/secrets/tls.key", ".git/config", "runs/a/best.json", ".venv"])
def test_the_builder_is_not_sent(path):
    assert not in_context(path)
