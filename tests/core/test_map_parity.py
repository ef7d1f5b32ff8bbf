"""Full-size DUET and HAMT checkpoints, against scores and walks recorded from the authors' own agents."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest

from tests.commands import run
from tests.core.parity import lines, seeded_inputs, served, write_episodes
from tests.servers import serving, wait_until
from vlnse.ensemble.action_space import MapActionSpace
from vlnse.ensemble.vote import softmax
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.runtimes.choice import torch_ensemble
from vlnse.training.losses import towards_goal
from vlnse.world import simulator
from vlnse.world.features import open_features
from vlnse.world.splits import load_split
from vlnse_client import Candidate, Client, Observation


@pytest.fixture(scope="module")
def inputs(reference, tmp_path_factory):
    with seeded_inputs(reference, tmp_path_factory.mktemp("parity"), "--map") as folder:
        yield folder


@pytest.fixture(scope="module")
def features(inputs):
    return open_features(inputs / "features_val_unseen.hdf5", width=768)


def recorded(reference, name, arch):
    return lines(reference / "parity" / f"{name}_{arch}.jsonl")


def drive_routes(server, bundle, routes, features):
    """Each route's decisions. Routes share batches, and the server is killed while all are under way."""
    decisions = {route["instr_id"]: [] for route in routes}

    def drive(route):
        with client.episode(route["instruction"], truncate=True, max_moves=90, timeout=300) as episode:
            for step in route["steps"]:
                candidates = [
                    Candidate(c["viewpoint"], c["heading"], c["elevation"], position=c["position"])
                    for c in step["candidates"]
                ]
                views, place = features.panorama(route["scan"], step["viewpoint"]), step["position"]
                seen = Observation(
                    step["heading"],
                    step["elevation"],
                    candidates,
                    views,
                    viewpoint=step["viewpoint"],
                    position=place,
                )
                decisions[route["instr_id"]].append(episode.step(seen, 300))
            return episode.replays

    with Client(server.address) as client, ThreadPoolExecutor(8) as pool:
        replays = pool.map(drive, routes)
        wait_until(lambda: sum(map(len, decisions.values())) >= 12, 300)
        server.stop()
        with serving(bundle, "--port", server.address.rpartition(":")[2]):
            assert sum(replays) > 0
    assert max(each.batch_size for each in chain(*decisions.values())) > 1
    return decisions


def walk_through(server, reference, features, runs, folder):
    split = write_episodes(reference, runs, folder / "chosen.json")
    data = ("--data", reference / "r2r", "--split", split)
    out = folder / "walked.json"
    run("vlnse", "eval", "--server", server.address, *data, "--features", features.path, "--out", out)
    run("vlnse", "score", out, *data)  # which refuses a walk that skips a hop
    return [each["trajectory"] for each in json.loads(out.read_text())]


def walk_alone(reference, inputs, features, runs):
    """Each of one member's recorded runs, with the viewpoints and the steps' outcomes of ours."""
    [name] = runs[0]["members"]
    split = load_split(reference / "r2r", str(write_episodes(reference, runs, inputs / "chosen.json")))
    ensemble, outcomes = (
        torch_ensemble([load_member(MemberEntry(path=str(inputs / name)))]),
        [[] for _ in runs],
    )
    walks = evaluate(ensemble, split, features, on_step=lambda row, each: outcomes[row].append(each)).walks
    for line, episode, walk, own in zip(runs, split.episodes, walks, outcomes, strict=True):
        yield line, [split.graphs[episode.scan].viewpoints[pose.viewpoint] for pose in walk], own


def unvisited_scores(line, step):
    """By node, with None for STOP. The authors also list the visited nodes, at minus infinity."""
    *nodes, stop = line["scores"][step]
    return {node: score for node, score in zip(line["nodes"], nodes, strict=False) if score is not None} | {
        None: stop
    }


def assert_scores(options, scores, expected):
    assert {*options, None} == expected.keys()
    np.testing.assert_allclose(scores, [expected[option] for option in (*options, None)], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_four_duets_through_the_server(reference, inputs, features):
    names, routes = [f"duet-{number}" for number in range(4)], recorded(reference, "routes", "duet")
    runs = [line for line in recorded(reference, "free_run", "duet") if line["members"] == names]
    with served(inputs, *names) as server:
        walks = walk_through(server, reference, features, runs, inputs)
        decisions = drive_routes(server, inputs / "best.bundle", routes, features)
    assert [[step[0] for step in walk] for walk in walks] == [[*chain(*line["trajectory"])] for line in runs]
    for line in recorded(reference, "scores", "duet"):
        assert len(decisions[line["instr_id"]]) == len(line["scores"])
        for step, decision in enumerate(decisions[line["instr_id"]]):
            own = decision.member_scores[names.index(line["member"])]
            assert_scores(decision.options, own, unvisited_scores(line, step))


def test_a_duet_alone_walks_as_recorded(reference, inputs, features):
    runs = [line for line in recorded(reference, "free_run", "duet") if line["members"] == ["duet-0"]]
    for line, walk, outcomes in walk_alone(reference, inputs, features, runs):
        assert walk == [*chain(*line["trajectory"])]
        for step, outcome in enumerate(outcomes):
            assert_scores(outcome.state.space.options, outcome.scores, unvisited_scores(line, step))


def test_two_hamts_through_the_server(reference, inputs, features):
    names = ["hamt-0", "hamt-1"]
    with served(inputs, *names) as server:
        decisions = drive_routes(
            server, inputs / "best.bundle", recorded(reference, "routes", "hamt"), features
        )
    for line in recorded(reference, "scores", "hamt"):
        for decision, ids, scores in zip(
            decisions[line["instr_id"]], line["candidates"], line["scores"], strict=True
        ):
            own = decision.member_scores[names.index(line["member"])]
            assert_scores(decision.options, own, dict(zip([*ids, None], scores, strict=True)))


def test_a_hamt_alone_walks_as_recorded(reference, inputs, features):
    runs = [line for line in recorded(reference, "free_run", "hamt") if line["members"] == ["hamt-0"]]
    for line, walk, outcomes in walk_alone(reference, inputs, features, runs):
        assert walk == [step[0] for step in line["trajectory"]]
        for outcome, ids, scores in zip(outcomes, line["candidates"], line["scores"], strict=True):
            expected = dict(zip([*ids, None], scores, strict=True))
            assert_scores(outcome.state.space.options, outcome.scores, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["duet-0", "duet-1", "duet-2", "duet-3", "hamt-0", "hamt-1"])
def test_each_member_alone_walks_as_recorded_through_the_server(reference, inputs, features, name):
    runs = [line for line in recorded(reference, "free_run", name[:4]) if line["members"] == [name]]
    with served(inputs, name) as server:
        walks = walk_through(server, reference, features, runs, inputs)
    for line, walk in zip(runs, walks, strict=True):
        expected = [each for step in line["trajectory"] for each in step if isinstance(each, str)]
        assert [step[0] for step in walk] == expected


def test_the_map_gives_the_recorded_routes_ways_back_and_expert_labels(reference, features):
    split = load_split(reference / "r2r", "val_unseen")
    goals, scored = (
        {episode.id: episode.path[-1] for episode in split.episodes},
        recorded(reference, "scores", "duet"),
    )
    for route in recorded(reference, "routes", "duet"):
        graph, space = split.graphs[route["scan"]], MapActionSpace()
        goal = graph.index[goals[route["instr_id"]]]
        for step in route["steps"]:
            if step["viewpoint"] in space.options:
                assert space.path_to(space.options.index(step["viewpoint"])) == [
                    *step["via"],
                    step["viewpoint"],
                ]
            here = graph.index[step["viewpoint"]]
            space = space.after(simulator.observe(graph, features, simulator.Pose(here, step["view"])))
            ours = [*space.options, None][towards_goal(graph, space, goal)]
            assert (ours is None) == (step["expert"] is None)
            if ours:  # all nodes on a shortest path tie
                ways = [
                    graph.distances[[here, goal], graph.index[each]].sum() for each in (ours, step["expert"])
                ]
                assert ways[0] == pytest.approx(ways[1], abs=1e-6)
        for line in (line for line in scored if line["instr_id"] == route["instr_id"]):
            steps = (unvisited_scores(line, step).values() for step in range(len(route["steps"])))
            assert space.way_back([softmax(np.float32([*each]))[-1] for each in steps]) == line["way_back"]
