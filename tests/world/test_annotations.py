import gzip
import json
import math
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.world.building import entries, entry, save
from vlnse.base.errors import InputError
from vlnse.world import json_stream
from vlnse.world.annotations import read_episodes
from vlnse.world.episodes import Episode
from vlnse.world.splits import load_split

EXPECTED = [
    Episode("1_0", "1", "house", ("a", "b", "f"), 1.5, "Pass the café."),
    Episode("1_1", "1", "house", ("a", "b", "f"), 1.5, "Go east."),
    Episode("2_0", "2", "house", ("a", "d", "e"), 1.5, "Climb the stair."),
]


def each_instruction(**fields):
    return [
        {"scan": e.scan, "path": e.path, "heading": e.heading, "instruction": e.instruction}
        | {key: value(e) for key, value in fields.items()}
        for e in EXPECTED
    ]


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


FORMS = {
    "r2r": entries(),
    "string ids": [{**e, "path_id": str(e["path_id"])} for e in entries()],
    "ids with a point": [{**e, "path_id": float(e["path_id"])} for e in entries()],
    "separate accents": [entry(1, "abf", ["Pass the cafe\u0301.", "Go east."]), entries()[1]],
    "enc": [{**e, "instr_encodings": [[101, 7, 102]] * len(e["instructions"])} for e in entries()],
    "r4r": [{**e, "first_path_id": 5, "second_path_id": 6, "shortest_path": ["a"]} for e in entries()],
    "gaps from pandas": [
        {**e, "distance": math.nan, "language": math.nan, "x": -math.inf} for e in entries()
    ],
    "instr_id": each_instruction(instr_id=lambda e: e.id, path_id=lambda e: int(e.path_id)),
    "instr_id alone": each_instruction(instr_id=lambda e: e.id),
    "rxr": each_instruction(
        path_id=lambda e: int(e.path_id), instruction_id=lambda e: int(e.id[-1]), language=lambda e: "en-IN"
    ),
}
SAVERS = {
    "list.json": lambda values: json.dumps(values).encode(),
    "windows.json": lambda values: (
        json.dumps(values, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "lines.jsonl": lambda values: lines(values).encode(),
    "windows é.jsonl": lambda values: (lines(values) + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "lines.jsonl.gz": lambda values: gzip.compress(lines(values).encode()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SAVERS)
def test_every_form_gives_the_same_episodes(data, split, form, name):
    (data / name).write_bytes(SAVERS[name](FORMS[form]))
    loaded = load_split(data, str(data / name))
    assert loaded.episodes == EXPECTED
    assert loaded.digest == split.digest


def test_fgr2r_may_annotate_three_of_four_instructions(tmp_path):
    words = [[["go"], ["and", "stop"]], [["walk"]], [["it", "'s", "there"]]]
    views = [[[1, 3], [3, 3]], [[1, 3]], [[1, 3]]]
    file = save(
        tmp_path / "f.json", [entry(1, "abf", "wxyz", new_instructions=repr(words), chunk_view=views)]
    )
    first, _, third, fourth = read_episodes(file)
    assert (first.sub_instructions, first.chunk_views) == ((("go",), ("and", "stop")), ((1, 3), (3, 3)))
    assert third.sub_instructions == (("it", "'s", "there"),)
    assert (fourth.id, fourth.sub_instructions, fourth.chunk_views) == ("1_3", None, None)


def test_token_ids_are_kept_without_padding_where_there_is_no_text(tmp_path):
    padded = [101, 2175, 102] + [0] * 77
    bare = {key: value for key, value in entry(3, "ab", instr_enc=padded).items() if key != "instructions"}
    values = [entry(1, "ab", ["go"], instr_enc=padded), entry(2, "ab", [""], instr_enc=padded), bare]
    episodes = read_episodes(save(tmp_path / "aug.json", values))
    assert [(e.instruction, e.token_ids) for e in episodes] == [("go", None)] + [("", (101, 2175, 102))] * 2


def test_a_large_file_is_never_held_whole(tmp_path):
    file = save(tmp_path / "aug.json", [entry(n, "ab", ["go " * 2000]) for n in range(1000)])
    next(read_episodes(file))  # imports
    tracemalloc.start()
    count = sum(1 for _ in read_episodes(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < file.stat().st_size / 5


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('a]},"\\é🙂 ', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a}", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(_VALUES, min_size=1, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]), st.data())
def test_a_list_is_read_alike_wherever_its_chunks_end(tmp_path_factory, values, chunk, indent, data):
    path, text = tmp_path_factory.getbasetemp() / "chunks.json", json.dumps(values, indent=indent)
    with patch.object(json_stream, "_CHUNK", chunk):
        path.write_text(text)
        assert list(json_stream.json_entries(path)) == values
        path.write_text(text[: data.draw(st.integers(1, len(text) - 1))])
        with pytest.raises(InputError, match="is cut off"):
            list(json_stream.json_entries(path))


@pytest.mark.parametrize(
    "text", ["[1,]", "[1 2]", "[1][2]", "[{'a': 1}]", "12", "[" * 100_000], ids=lambda text: text[:12]
)
def test_what_is_not_one_list_is_refused(tmp_path, text):
    (tmp_path / "f.json").write_text(text)
    with pytest.raises(InputError, match="is not a JSON list"):
        list(json_stream.json_entries(tmp_path / "f.json"))


def test_rxr_is_chosen_by_language(tmp_path):
    tags = ["en-IN", "en-US", "hi-IN"]
    file = tmp_path / "rxr.jsonl"
    file.write_text(lines(entry(7, "ab", instruction_id=n, language=tag) for n, tag in enumerate(tags, 50)))

    def ids(language):
        return [episode.id for episode in read_episodes(file, language)]

    assert ids("en") == ["7_50", "7_51"]
    assert ids("EN_us") == ["7_51"]
    assert ids("all") == ["7_50", "7_51", "7_52"]
    with pytest.raises(InputError, match=r"mixes languages.*en-IN, en-US, hi-IN"):
        ids(None)
    with pytest.raises(InputError, match="no instructions in 'e'"):
        ids("e")


@pytest.mark.parametrize("name", SAVERS)
def test_a_cut_off_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(SAVERS[name](entries())[:-20])
    with pytest.raises(InputError, match="is cut off"):
        list(read_episodes(tmp_path / name))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "f.json").write_text(json.dumps(entries(), ensure_ascii=False), encoding=encoding)
    with pytest.raises(InputError, match="in UTF-8"):
        list(read_episodes(tmp_path / "f.json"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (entry(1, "ab", heading=90), "entry 2: heading: 90.0 is probably in degrees"),
        (entry(1, "ab", heading=math.nan), "entry 2: heading"),
        (entry(1, "ab", ["go", math.nan]), "entry 2: instructions.1"),
        (entry(1, ""), "entry 2: path"),
        (entry(None, "ab"), "needs a path_id or an instr_id"),
        ({**entry(1, "ab"), "instructions": None}, "needs `instructions`"),
        (entry(1, "ab", new_instructions="open('x')"), "new_instructions: must hold a Python list"),
        ({"instr_id": "1_0", "trajectory": []}, "does not hold annotations"),
        ("text", "does not hold annotations"),
    ],
)
def test_a_faulty_entry_is_named(tmp_path, value, message):
    with pytest.raises(InputError, match=message):
        list(read_episodes(save(tmp_path / "f.json", [entry(0, "ab"), value])))


def test_real_files_agree_with_r2r(reference):
    def content(split):
        episodes = load_split(reference / "r2r", str(split)).episodes
        return {e.id: (e.path_id, e.scan, e.path, e.heading, e.instruction.split()) for e in episodes}

    clean = content("val_unseen")
    assert len(clean) == 2349
    assert content("FGR2R_val_unseen") == clean
    for name in ("R2R_val_unseen_enc_sample.json", "R2R_val_unseen_instr_100.json"):
        assert content(reference / "cases" / name).items() <= clean.items()


def test_real_rxr_and_a_building_that_is_not_matterports(reference):
    rxr = load_split(reference / "r2r", str(reference / "cases/rxr_sample.jsonl"), "en-US")
    assert [episode.id for episode in rxr.episodes] == ["1380_113265"]
    assert len(load_split(reference / "cases/coda", "coda").episodes) == 120
