"""Quick checks of the image. test_image.py builds it."""

import re
import stat
import sys
from importlib.metadata import packages_distributions

import pytest

from tests.deploy.dockerfile import entrypoint, in_context, last, stages
from tests.deploy.support import PROJECT, ROOT, SEEN
from tests.servers import serving
from vlnse_client import Client


def test_the_serve_group_is_a_part_of_the_full_list():
    assert set(PROJECT["dependency-groups"]["serve"]) <= set(PROJECT["project"]["dependencies"])


def test_a_bundle_is_served_without_the_rest_of_that_list(deployed_bundle):
    rest = set(PROJECT["project"]["dependencies"]) - set(PROJECT["dependency-groups"]["serve"])
    names = {re.match(r"[\w-]+", line)[0] for line in rest}
    absent = [
        module
        for module, owners in packages_distributions().items()
        if {owner.lower().replace("_", "-") for owner in owners} <= names
    ]
    assert {"torch", "yaml"} <= set(absent)
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import vlnse_server.__main__"
    with (
        serving(deployed_bundle, program=(sys.executable, "-c", program)) as server,
        Client(server.address) as client,
        client.episode("Pass the sofa and stop.") as episode,
    ):
        assert episode.step(SEEN).member_scores.shape == (3, 3)


def test_the_wheel_is_built_from_every_package_and_the_builder_is_sent_them():
    copied = {source for word, rest in stages()["wheel"] if word == "COPY" for source in rest.split()[:-1]}
    assert copied >= set(PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert [path for path in copied if not ((ROOT / path).exists() and in_context(path))] == []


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
