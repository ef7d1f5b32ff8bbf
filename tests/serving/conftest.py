import shutil
import subprocess

import pytest

from tests.members import make_bundle
from tests.servers import serving
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import MANIFEST, read_manifest, write_manifest
from vlnse_client import Client


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def mixed_bundle(tmp_path_factory):
    """Its state grows with every step, it reads panoramas, and its features are narrower."""
    return make_bundle(tmp_path_factory.mktemp("mixed"), width=16, archs=("past-action", "envdrop"))


@pytest.fixture(scope="session")
def new_bundle(tmp_path_factory):
    """Other weights for the same features. It takes 60 tokens where `bundle` takes 80, and seldom stops."""
    return make_bundle(tmp_path_factory.mktemp("new"), seed=2, max_tokens=60)


@pytest.fixture(scope="session")
def twin_bundle(bundle, tmp_path_factory):
    """The same scores under another id."""
    twin = shutil.copytree(bundle, tmp_path_factory.mktemp("twin") / "twin.bundle")
    spec = read_manifest(twin).ensemble
    (twin / MANIFEST).unlink()
    members = [member.model_copy(update={"name": f"twin-{member.name}"}) for member in spec.members]
    write_manifest(twin, spec.model_copy(update={"members": members}), {})
    return twin


@pytest.fixture(scope="session")
def ensemble(bundle):
    return load_bundle(bundle, "cpu").ensemble


@pytest.fixture(scope="session")
def server(bundle):
    """With default settings. Tests that harm a server start their own."""
    with serving(bundle) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    """Self-signed, so each certificate is its own authority."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("pems")
    for name in ("server", "robot", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
