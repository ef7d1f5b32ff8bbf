"""The files: their limit, what survives damage, and a disk that stalls."""

import os
import random
import stat
import threading

import pytest

from vlnse.base.errors import InputError
from vlnse.recordings import blocks
from vlnse.recordings.folder import Folder
from vlnse.recordings.format import BLOCK, Kind, Opening
from vlnse.recordings.index import find_files, index_streams, read_entries
from vlnse.recordings.writer import Recorder

OPENING = Opening(id="../../x", peer="", members=[], vote="sum", resent=None)


def write(folder, messages, limit=2**20):
    """A stream for each list of messages, and a block for each message."""
    losses = []
    recorder = Recorder(Folder(folder, limit), False, lambda *loss: losses.append(loss))
    for own in messages:
        transcript = recorder.open(OPENING)
        for message in own:
            transcript.add(Kind.REQUEST, message)
            assert recorder.flush(30)
    return losses


def read(*paths):
    return [[data for _, data in read_entries(own)][1:] for own in index_streams(find_files(paths)).streams]


def test_the_oldest_go_first_and_only_our_own_files(tmp_path, caplog):
    folder = tmp_path / "new"
    write(folder, [[b"from an earlier run"]])
    (folder / "notes.txt").write_bytes(bytes(2**21))
    messages = [[bytes([number]) * 40_000] for number in range(60)]
    assert write(folder, messages) == []
    files = list(folder.glob("*.vlnrec"))
    assert 0.9 * 2**20 < sum(each.stat().st_size for each in files) <= 2**20
    assert sorted(read(folder)) == messages[-len(files) :]
    assert len(caplog.messages) == 61 - len(files)  # one for each file that is gone
    assert (folder / "notes.txt").exists() and list(tmp_path.iterdir()) == [folder]
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_file_that_is_cut_or_damaged_gives_only_what_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "WRITE_SECONDS", 0)
    chance = random.Random(0)
    messages = [chance.randbytes(50) for _ in range(5)]
    write(tmp_path, [messages])
    [path] = tmp_path.iterdir()
    whole, counts = path.read_bytes(), []
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        [found] = read(path) or [[]]
        assert found == messages[: len(found)]
        counts.append(len(found))
    assert counts == sorted(counts) and set(counts) == set(range(6))
    for at in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        [found] = read(path) or [[]]
        assert found == messages[: len(found)] != messages
    path.write_bytes(whole + bytes(10 * BLOCK.size))  # as a power cut may leave it
    assert read(path, tmp_path) == [messages]  # and a file that is named twice counts once


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for path, message in [(tmp_path, "holds no recordings"), (tmp_path / "notes.txt", "not a recording")]:
        with pytest.raises(InputError, match=message):
            read(path)


def test_a_stalled_disk_costs_recordings_and_bounded_memory(tmp_path, monkeypatch):
    moving, writev, losses = threading.Event(), os.writev, []
    monkeypatch.setattr(os, "writev", lambda *arguments: moving.wait() and writev(*arguments))
    recorder = Recorder(Folder(tmp_path, 2**30), False, lambda cause, _: losses.append(cause))
    stalled = recorder.open(OPENING)
    for _ in range(40):
        stalled.add(Kind.REQUEST, bytes(2**20))
        assert recorder.nbytes <= recorder.max_bytes
    moving.set()
    assert recorder.flush(30) and losses == ["slow_disk"]
    stalled.add(Kind.REQUEST, b"after a gap")
    recorder.open(OPENING).add(Kind.REQUEST, b"later")
    assert recorder.flush(30)
    assert read(tmp_path) == [[bytes(2**20)] * 15, [b"later"]]


def test_recording_goes_on_after_the_folder_is_deleted(tmp_path):
    folder = Folder(tmp_path / "kept", 2**20)
    folder.append(bytearray(b"x"))
    next((tmp_path / "kept").iterdir()).unlink()
    (tmp_path / "kept").rmdir()
    folder.append(bytearray(b"again"))
    assert next((tmp_path / "kept").iterdir()).read_bytes().endswith(b"again")
