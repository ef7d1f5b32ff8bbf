import json

import numpy as np
import pytest
import yaml

from benchmarks.building import ROOMS, Building
from tests.commands import run
from vlnse.base.errors import InputError
from vlnse.site.mapping import map_site
from vlnse.site.routes import Route, _entry, write_routes
from vlnse.world.graph import Graph
from vlnse.world.splits import load_split


@pytest.fixture
def site(tmp_path):
    (tmp_path / "places.yaml").write_text(yaml.dump({"add": {name: list(at) for name, at in ROOMS.items()}}))
    map_site(Building().write_map(tmp_path / "office.yaml"), tmp_path, 0.25)
    return tmp_path


@pytest.mark.parametrize("named", [True, False])
def test_splits_share_no_pair_of_ends_and_say_that_they_are_generated(site, named):
    if not named:
        (site / "places.yaml").write_text("")
        map_site(site / "office.yaml", site, 0.25)
    assert "generated instructions" in run("vlnse", "site", "routes", site).stdout
    splits = [load_split(site, name) for name in ("train", "val", "test")]
    ends = [{frozenset((e.path[0], e.path[-1])) for e in split.episodes} for split in splits]
    assert len(set.union(*ends)) == sum(map(len, ends)) > 100
    for entry in json.loads((site / "R2R_val.json").read_text()):
        assert "generated" in entry["source"] and entry["distance"] > 3
        goal = entry["path"][-1].replace("-", " ") if named else "stop after"
        assert all(goal in text.rpartition(", then ")[2] for text in entry["instructions"])


def test_instructions_tell_turns_distances_and_names():
    """North for 4 m, then east, then north-east. It starts facing west."""
    positions = np.array([(0, 0, 0), (0, 2, 0), (0, 4, 0), (3, 4, 0), (5, 6, 0)], float)
    graph = Graph("lab", "abcde", positions, np.eye(5, k=1, dtype=bool) | np.eye(5, k=-1, dtype=bool))

    class Plain:
        uniform, random = staticmethod(lambda *_: 1.5 * np.pi), staticmethod(lambda: 0)
        choice = staticmethod(lambda choices: choices[0])

    assert _entry(graph, {4: ["MRI room"]}, 1, Route([0, 1, 2, 3, 4], "MRI room"), Plain)["instructions"][
        1:
    ] == [
        "Turn right and walk 4 metres, then turn right and walk 3 metres, "
        "then bear left and stop at the MRI room.",
        "Go to the MRI room.",
    ]


def test_a_shared_name_means_its_nearest_waypoint_however_it_is_typed(site):
    (site / "places.yaml").write_text("name: {w1: store room, w30: Store  Room}")
    map_site(site / "office.yaml", site, 0.25)
    write_routes(site, site, 30)
    episodes = [each for name in ("train", "val", "test") for each in load_split(site, name).episodes]
    assert len({(each.path[0], each.path[-1]) for each in episodes}) == len(
        {each.path[0] for each in episodes}
    )


def test_held_out_routes_stay_held_out_under_another_seed(site):
    def paths(seed):
        write_routes(site, site, 10, seed)
        return {episode.path for episode in load_split(site, "test").episodes}

    assert paths(0) == paths(1)


def test_routes_that_people_wrote_are_not_replaced(site):
    (site / "R2R_val.json").write_text('[{"instructions": ["Mine."]}]')
    with pytest.raises(InputError, match="would be lost"):
        write_routes(site, site, 10)
    assert not (site / "R2R_train.json").exists()


def entries_of(site, *splits):
    return [entry for name in splits for entry in json.loads((site / f"R2R_{name}.json").read_text())]


def test_the_default_routes_lead_from_every_waypoint_to_every_name(tmp_path, capsys):
    (tmp_path / "places.yaml").write_text("add: {The Lab: [2, 6.2], entrance: [52, 6.2], exit: [52, 6.2]}")
    graph = map_site(Building().write_map(tmp_path / "office.yaml", 3, 1), tmp_path, 0.25)[0]
    write_routes(tmp_path, tmp_path)
    entries = entries_of(tmp_path, "train", "val", "test")
    errands = {
        (each["path"][0], each["instructions"][-1].split(" the ")[1].split()[0].strip("."))
        for each in entries
    }
    assert errands == {(each.id, name) for each in graph.included for name in ("Lab", "entrance", "exit")}
    assert {len(episode.path) for episode in load_split(tmp_path, "train").episodes} >= {1, 20}
    assert min(each["distance"] for each in entries_of(tmp_path, "val", "test")) >= 3
    texts = [text for each in entries for text in each["instructions"]]
    assert not any("the the" in text.lower() or len(text.replace(",", " ,").split()) > 57 for text in texts)
    assert not capsys.readouterr().err
    write_routes(tmp_path, tmp_path, 10)
    assert "--max-moves 10 leaves out" in capsys.readouterr().err
