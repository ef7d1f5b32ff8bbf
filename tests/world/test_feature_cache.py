import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.world.building import panoramas, tsv_lines
from vlnse.base.errors import InputError
from vlnse.world import feature_cache
from vlnse.world.features import open_features, write_tsv


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLNSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    write_tsv(tmp_path / "f.tsv", panoramas())
    return tmp_path / "f.tsv"


def assert_holds(features, rows):
    np.testing.assert_array_equal(features.panorama(*rows[-1][:2]), rows[-1][2])


def test_many_readers_at_once_convert_once(source, monkeypatch):
    reads, read_rows = [], feature_cache.read_rows
    monkeypatch.setattr(feature_cache, "read_rows", lambda path: reads.append(path) or read_rows(path))
    with ThreadPoolExecutor(6) as pool:
        for features in pool.map(open_features, [source] * 12):
            assert_holds(features, panoramas())
    assert reads == [source]


def test_a_rewrite_that_keeps_size_and_time_is_seen(source, cache):
    before, status = open_features(source), source.stat()
    rows = [*panoramas()[:-1], panoramas(encoder="two")[-1]]
    source.write_text("\n".join(tsv_lines(rows)) + "\n")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.stat().st_size == status.st_size

    assert_holds(open_features(source), rows)
    assert_holds(before, panoramas())
    assert len(list(cache.rglob("views.f32"))) == 1


def test_a_file_that_is_still_being_written_is_not_cached(source, cache, monkeypatch):
    read_rows = feature_cache.read_rows

    def while_growing(path):
        yield from read_rows(path)
        write_tsv(path, panoramas(encoder="two"))

    monkeypatch.setattr(feature_cache, "read_rows", while_growing)
    with pytest.raises(InputError, match="changed while it was read"):
        open_features(source)
    assert not list(cache.rglob("views.f32"))


@pytest.mark.parametrize("name", ["views.f32", "index.json"])
def test_a_damaged_cache_is_rebuilt(source, cache, name):
    open_features(source)
    os.truncate(next(cache.rglob(name)), 40)
    assert_holds(open_features(source), panoramas())


def test_a_killed_conversion_leaves_no_lock_and_no_litter(source, cache):
    script = (
        "import os, pathlib, sys\n"
        "from vlnse.world import feature_cache\n"
        "feature_cache.probe_of = lambda views: os.kill(os.getpid(), 9)\n"
        "feature_cache.cached_features(pathlib.Path(sys.argv[1]), 8)"
    )
    assert subprocess.run([sys.executable, "-c", script, source]).returncode == -9
    assert list(cache.rglob("*.partial"))
    assert_holds(open_features(source), panoramas())
    assert not list(cache.rglob("*.partial"))


def test_conversion_never_holds_the_file(tmp_path):
    write_tsv(tmp_path / "f.tsv", (("house", f"{n:03}", np.full((36, 256), n)) for n in range(400)))
    tracemalloc.start()
    features = open_features(tmp_path / "f.tsv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (features.panorama("house", "399") == 399).all()
    assert peak < features.path.stat().st_size / 4


def test_an_unwritable_cache_names_the_remedy(source, cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(InputError, match="Set VLNSE_CACHE"):
        open_features(source)


def test_a_cache_that_was_edited_in_place_is_rebuilt(source, cache):
    open_features(source)
    with next(cache.rglob("views.f32")).open("r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(bytes(16))
    assert_holds(open_features(source), panoramas())
    index = next(cache.rglob("index.json"))
    index.write_text(index.read_text().replace('"house_f", "house_island"', '"house_island", "house_f"'))
    assert_holds(open_features(source), panoramas())
