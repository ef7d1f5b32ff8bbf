import os

import pytest

from vlnse.base.errors import InputError
from vlnse.base.files import atomic, write_json


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    write_json(tmp_path / "kept.json", [1], indent=None)
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "kept.json") as draft:
        draft.write_text("[2")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]\n"]


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device or a pipe"):
        write_json(tmp_path / "pipe", [])
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_its_draft_is_private(tmp_path, mode):
    write_json(path := tmp_path / "best.json", [1])
    path.chmod(mode)
    os.utime(path, (0, 0))
    with atomic(path) as draft:
        draft.write_text("[2]")
        assert not draft.parent.stat().st_mode & 0o077
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("[2]", mode)
    assert path.stat().st_mtime > 0


def test_a_replaced_folder_keeps_its_permissions_and_those_of_its_files(tmp_path):
    def write(*names):
        with atomic(folder) as draft:
            draft.mkdir()
            for name in names:
                (draft / name).touch()

    folder = tmp_path / "best.bundle"
    write("private", "gone")
    usual = (folder / "private").stat().st_mode & 0o777
    folder.chmod(0o710)
    (folder / "private").chmod(0o400)
    write("private", "new")
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}
    assert modes == {"best.bundle": 0o710, "private": 0o400, "new": usual}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_a_file_that_root_replaces_stays_its_owners(tmp_path):
    write_json(path := tmp_path / "best.json", [1])
    os.chown(path, 1234, 5678)
    write_json(path, [2])
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
