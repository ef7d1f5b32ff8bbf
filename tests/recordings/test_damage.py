"""Damage costs the blocks that it touches and no more, and is always told.

released.vlnrec is what the server of 6b517b8 recorded of twelve episodes, three at a time, with BUNDLE.
Never write it again with later code.
"""

import errno
import json
import os
import random
import subprocess
import time
from collections import defaultdict
from itertools import count, takewhile
from pathlib import Path

import pytest

from tests.commands import command_line
from tests.recordings.support import replayed_exactly
from vlnse.base.errors import InputError
from vlnse.cli.commands import replay, report
from vlnse.evaluation.calibration import UNDECIDED
from vlnse.evaluation.recorded import recorded_cases
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.folder import Folder
from vlnse.recordings.format import BLOCK, ENTRY, FIRST_LINE, Kind
from vlnse.recordings.index import index_streams, read_entries
from vlnse.runtimes.choice import torch_ensemble
from vlnse_export.trial import RecordedTrial

RELEASED = Path(__file__).with_name("released.vlnrec")
BUNDLE = Path(__file__).parents[1] / "released" / "0.1.0" / "best.bundle"
WHOLE = RELEASED.read_bytes()
PAGE = 4096


def store(path, data):
    """As a file that no server is still writing."""
    path.write_bytes(data)
    os.utime(path, (0, 0))
    return path


def blocks_of(data):
    at = len(FIRST_LINE)
    while at < len(data):
        yield (block := data[at : at + BLOCK.size + BLOCK.unpack_from(data, at)[0]])
        at += len(block)


def streams_in(blocks):
    """Each stream's messages, up to its first gap."""
    found = defaultdict(dict)
    for block in blocks:
        at = BLOCK.size
        while at < len(block):
            stream, place, _, _, nbytes = ENTRY.unpack_from(block, at)
            at += ENTRY.size + nbytes
            found[stream][place] = block[at - nbytes : at]
    return [[own[n] for n in takewhile(own.__contains__, count())] for own in found.values() if 0 in own]


def harm(data, chance):
    start = chance.choice([0, chance.randrange(len(FIRST_LINE)), *chance.choices(range(len(data) + 1), k=4)])
    part = data[start : start + chance.choice([1, 7, 512, PAGE, PAGE, 3 * PAGE, len(data)])]
    flipped = bytes(each ^ 1 << chance.randrange(8) for each in part[:1]) + part[1:]
    noise = chance.randbytes(len(part))
    instead = chance.choice([bytes(len(part)), b"\xff" * len(part), noise, flipped, b"", noise + part])
    return data[:start] + instead + data[start + len(part) :]


def written_today(folder):
    """Large and small blocks, of features that often look like the start of a block, by a clock near 1970."""
    chance, places, writer = random.Random(0), defaultdict(count), Folder(folder, 2**30)
    for number in range(40):
        entries = bytearray()
        for stream in chance.choices(range(number // 2, number // 2 + 3), k=chance.randint(1, 4)):
            floats = chance.choices([bytes(4), b"\0\0\0\x40", b"\0\0\1\x41"], k=chance.choice([0, 9, 900]))
            entries += ENTRY.pack(stream, next(places[stream]), Kind.REQUEST, 9.0 + number, 4 * len(floats))
            entries += b"".join(floats)
        writer.append(entries)
    return next(folder.iterdir()).read_bytes()


@pytest.mark.parametrize("released", [True, False])
def test_every_sound_block_is_read_and_any_damage_is_told(released, tmp_path):
    whole = WHOLE if released else written_today(tmp_path / "today")
    blocks = list(blocks_of(whole))
    for seed in range(300):
        chance, data = random.Random(seed), whole
        for _ in range(chance.randrange(4)):
            data = harm(data, chance)
        streams, _, damage = index_streams([store(tmp_path / "a.vlnrec", data)])
        found = [[message for _, message in read_entries(each)] for each in streams]
        if not any("Upgrade" in each for each in damage):
            assert found == streams_in(block for block in blocks if block in data), seed
        assert bool(damage) == (data != whole), seed


def test_what_is_left_of_an_episode_is_its_true_beginning(tmp_path):
    whole = {each.name: each.steps for each in Recordings([RELEASED])}
    streams = streams_in(blocks := list(blocks_of(WHOLE)))
    for start in range(0, len(WHOLE), 512):
        data = WHOLE[:start] + bytes(PAGE) + WHOLE[start + PAGE :]
        left = list(Recordings([store(tmp_path / "a.vlnrec", data)]))
        assert all(each.steps == whole[each.name][: len(each.steps)] for each in left)
        untouched = [each for each in streams_in(b for b in blocks if b in data) if each in streams]
        assert [len(each.steps) for each in left if each.outcome] == [3] * len(untouched) != []


def test_a_missing_block_or_file_is_told_though_the_rest_is_sound(tmp_path):
    blocks = list(blocks_of(WHOLE))
    store(tmp_path / "a.vlnrec", FIRST_LINE + b"".join(blocks[:2]))
    store(tmp_path / "c.vlnrec", FIRST_LINE + b"".join(blocks[3:]))
    [fault] = Recordings([tmp_path]).damage
    assert "end early" in fault
    (tmp_path / "a.vlnrec").unlink()  # as when the folder is full
    assert (found := Recordings([tmp_path])).headless and not found.damage


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (bytes(3 * PAGE), "nothing of it is left"),
        (b"hello\n", "not a recording"),
        (b"", "is empty"),
        (WHOLE.replace(b"1", b"3", 1), "Upgrade vlnse"),
    ],
    ids=["zeros", "foreign", "empty", "later"],
)
def test_a_useless_file_fails_a_command_only_if_there_is_no_other(content, words, tmp_path):
    store(tmp_path / "a.vlnrec", content)
    with pytest.raises(InputError, match=words):
        Recordings([tmp_path])
    found = Recordings([tmp_path, RELEASED])
    assert len(list(found)) == 12 and [words in each for each in found.damage] == [True]


def test_a_page_that_the_disk_cannot_read_costs_no_more_than_a_zeroed_one(tmp_path, monkeypatch):
    zeroed = list(Recordings([store(tmp_path / "a.vlnrec", WHOLE[:PAGE] + bytes(PAGE) + WHOLE[2 * PAGE :])]))
    pread = os.pread

    def failing(file, nbytes, start):
        if start < 2 * PAGE and start + nbytes > PAGE:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(file, nbytes, start)

    monkeypatch.setattr(os, "pread", failing)
    found = Recordings([RELEASED])
    assert list(found) == zeroed and found.damage


@pytest.mark.parametrize("written", [0, 5, len(WHOLE) - 5])
def test_a_block_that_a_server_is_still_writing_is_no_damage(written, tmp_path, monkeypatch):
    (tmp_path / "a.vlnrec").write_bytes(WHOLE[:written])
    monkeypatch.setattr(time, "sleep", lambda _: (tmp_path / "a.vlnrec").write_bytes(WHOLE))
    assert index_streams([tmp_path / "a.vlnrec"]).damage == []


def test_every_command_uses_the_rest_and_says_what_is_missing(tmp_path, capsys):
    assert replayed_exactly(BUNDLE, RELEASED) == (12, 36)
    store(tmp_path / "a.vlnrec", bytes(PAGE) + WHOLE[PAGE:])
    store(tmp_path / "b.vlnrec", bytes(PAGE))
    assert replayed_exactly(BUNDLE, tmp_path) == (9, 27)

    gate = command_line("vlnse", "replay", tmp_path, "--bundle", BUNDLE, "--min-agreement", 0.5, "--json")
    result = subprocess.run(gate, capture_output=True, text=True)
    assert result.returncode == 1 and "--allow-damage" in result.stderr
    numbers = json.loads(result.stdout)
    assert (numbers["agreement"], numbers["left_out"], len(numbers["damage"])) == (1, 3, 2)
    assert all(each in result.stderr for each in numbers["damage"])
    for options in ({}, {"min_agreement": 1, "allow_damage": True}):
        replay.command([tmp_path], BUNDLE, **options)
        assert "only what is left" in capsys.readouterr().out

    report.command(recordings=[tmp_path], out=tmp_path / "page.html", as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["episodes"], shown["left_out"], shown["damage"]) == (9, 3, numbers["damage"])
    assert "only what is left" in (tmp_path / "page.html").read_text()

    members = load_members(read_ensemble_file(BUNDLE.with_suffix(".json")).members)
    engine, recordings = torch_ensemble(members, calibration=UNDECIDED), Recordings([tmp_path])
    assert RecordedTrial(recordings).agreement(engine, engine).decisions == 27
    assert len(recorded_cases(engine, recordings, {f"job-{each}": True for each in range(12)})) == 9
