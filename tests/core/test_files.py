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
