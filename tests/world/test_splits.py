import pytest

from tests.world.building import entries, entry, nodes, save
from vlnse.base.errors import InputError
from vlnse.world.graph import graph_file
from vlnse.world.splits import halves, load_split


@pytest.mark.parametrize(
    ("file", "given", "name"),
    [
        ("R2R_x.json", "x", "x"),
        ("R2R_x.json", "R2R_x", "x"),
        ("R2R_x.json", "R2R_x.json", "x"),
        ("R4R_x.json", "R4R_x", "R4R_x"),
        ("annotations/R2R_x_enc.json", "x", "x"),
    ],
)
def test_a_split_is_found_by_name(data, file, given, name):
    save(data / file, [entry(9, "ab")])
    split = load_split(data, given)
    assert (split.name, split.episodes[0].id, split.scans, split.has_goals) == (name, "9_0", ["house"], True)


def test_an_unknown_name_lists_the_known_ones(data):
    with pytest.raises(InputError, match=r"It has val\. `vlnse data r4r"):
        load_split(data, "R4R_val")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "has no episodes"),
        ([entry(1, "ab"), entry("1", "ad")], "2 episodes with the id 1_0"),
        ([entry(1, "ab", [" "])], "episode 1_0 has a blank instruction"),
        ([entry(1, ["a", "hidden"])], "episode 1_0 passes viewpoint hidden"),
        ([entry(1, "af")], "episode 1_0 goes from a to f .* skips viewpoints"),
        ([entry(1, "ab", scan="barn")], "Building barn has no graph"),
        ([entry(1, "ab"), entry(2, "a")], "only a start, such as 2_0"),
    ],
)
def test_episodes_that_cannot_be_scored_are_refused(data, values, message):
    save(data / "R2R_x.json", values)
    with pytest.raises(InputError, match=message):
        load_split(data, "x")


def test_augmented_paths_are_filled_in(data, capsys):
    save(data / "aug.json", [entry(1, "af"), entry(1, "fbbae"), entry(2, "ab", [""], instr_enc=None)])
    split = load_split(data, "aug", fill_paths=True)
    assert ["".join(episode.path) for episode in split.episodes] == ["abf", "fbade"]
    assert "left out 1 episodes" in capsys.readouterr().err

    save(data / "aug.json", [entry(4, ["a", "island"])])
    with pytest.raises(InputError, match=r"episode 4_0 .* cannot be filled in"):
        load_split(data, "aug", fill_paths=True)


def test_the_digest_follows_episodes_and_graphs(data, split):
    digests = {
        split.digest,
        split.subset(split.episodes[:2]).digest,
        split.subset(split.episodes[::-1]).digest,
    }
    save(data / "R2R_val.json", [entries()[0], entry(2, "ade", ["Climb the stairs."])])
    digests.add(load_split(data, "val").digest)
    moved = nodes()
    moved[1]["pose"][3] += 0.1
    save(graph_file(data, "house"), moved)
    digests.add(load_split(data, "val").digest)
    assert len(digests) == 5


def test_halves_depend_on_the_buildings_alone(data):
    scans = [f"house{n}" for n in range(6)]
    for scan in scans:
        save(graph_file(data, scan), nodes())
    save(data / "even.json", [entry(scan, "ab", scan=scan) for scan in scans])
    save(data / "uneven.json", [entry(s, "ab", ["Go."] * 2**n, scan=s) for n, s in enumerate(scans[::-1])])
    a, b = halves(load_split(data, "even"))
    assert (a.name, len(a.scans), sorted(a.scans + b.scans)) == ("even:a", 3, scans)
    assert load_split(data, "uneven:a").scans == a.scans
    assert load_split(data, f"{data / 'uneven.json'}:b").scans == b.scans
    with pytest.raises(InputError, match="one building and too few routes"):
        load_split(data, "val:a")


def test_the_halves_of_val_unseen_are_fixed_and_nearly_equal(reference):
    assert [len(half.episodes) for half in halves(load_split(reference / "r2r", "val_unseen"))] == [
        1137,
        1212,
    ]
