import pytest

from tests.members import make_member
from tests.parts.support import architectures
from vlnse_export.bundling import export_members


@pytest.fixture(scope="module")
def members():
    """One of them reads no parts. The architecture is named only here: a bundle must do without it."""
    with architectures():
        return [
            make_member(arch, seed=seed)
            for seed, arch in enumerate(["sign-reader", "envdrop", "sign-reader"])
        ]


@pytest.fixture(scope="module")
def bundle(members, tmp_path_factory):
    export_members(members, "sum", path := tmp_path_factory.mktemp("parts") / "signs.bundle", {})
    return path
