"""Full-size checkpoints in the authors' format, against scores recorded from the authors' own code."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.commands import run
from tests.core.authors import write_ensemble
from tests.core.parity import lines, seeded_inputs, served, write_episodes
from tests.servers import serving
from vlnse.members.vocabulary import BERT, load_tokenizer
from vlnse.world.features import open_features
from vlnse_client import Candidate, Client, Observation


@pytest.fixture(scope="module")
def inputs(reference, tmp_path_factory):
    with seeded_inputs(reference, tmp_path_factory.mktemp("parity")) as folder:
        yield folder


@pytest.fixture(scope="module")
def features(inputs):
    return open_features(inputs / "features_val_unseen.tsv")


def check_routes(address, reference, features):
    """Sixteen at a time, so that episodes share batches."""
    recorded = {
        (line["member"], line["instr_id"]): line["scores"]
        for path in (reference / "parity").glob("scores_*.jsonl")
        for line in lines(path)
    }

    def drive(route):
        with client.episode(route["instruction"], truncate=True, timeout=300) as episode:
            for number, step in enumerate(route["steps"]):
                views = features.panorama(route["scan"], step["viewpoint"])
                candidates = [
                    Candidate(c["viewpoint"], c["heading"], c["elevation"], views[c["view"]])
                    for c in step["candidates"]
                ]
                panorama = views if description.needs_panorama else None
                decision = episode.step(
                    Observation(step["heading"], step["elevation"], candidates, panorama), 300
                )
                expected = [
                    recorded[member.name, route["instr_id"]][number] for member in description.members
                ]
                np.testing.assert_allclose(decision.member_scores, expected, rtol=0, atol=1e-4)
                np.testing.assert_allclose(decision.scores, np.sum(expected, 0), rtol=0, atol=1e-4)
                batches.append(decision.batch_size)

    routes, batches = lines(reference / "parity" / "routes.jsonl"), []
    with Client(address) as client, ThreadPoolExecutor(16) as pool:
        description = client.describe()
        list(pool.map(drive, routes))
    assert len(batches) == sum(len(route["steps"]) for route in routes)
    assert max(batches) > 1


def test_the_tokenizer_gives_the_recorded_ids(reference):
    tokenizer = load_tokenizer("word-pieces", BERT)
    for route in lines(reference / "parity" / "routes.jsonl"):
        assert tokenizer.encode(route["instruction"], 80).ids.tolist() == route["token_ids"]


def test_four_prevalent_members_through_the_server(reference, inputs, features):
    free_runs = lines(reference / "parity" / "free_run.jsonl")
    write_episodes(reference, free_runs, inputs / "chosen.json")

    with served(inputs, *(f"prevalent-{number}" for number in range(4))) as server:
        check_routes(server.address, reference, features)
        data = ("--data", reference / "r2r", "--features", features.path, "--split", inputs / "chosen.json")
        run("vlnse", "eval", "--server", server.address, *data, "--out", inputs / "walked.json")
        assert server.memory_mb("VmHWM") * 2**20 < 2.6e9

    for expected, found in zip(free_runs, json.loads((inputs / "walked.json").read_text()), strict=True):
        assert [step[0] for step in found["trajectory"]] == [step[0] for step in expected["trajectory"]]
        angles = [[step[1:] for step in walk["trajectory"]] for walk in (found, expected)]
        np.testing.assert_allclose(*angles, rtol=0, atol=1e-6)


def test_oscar_and_envdrop_in_one_ensemble_with_prevalent(reference, inputs, features):
    envdrop = {"path": "envdrop-0", "vocab": str(reference / "r2r" / "envdrop_train_vocab.txt")}
    with served(inputs, "oscar-0", "prevalent-0", envdrop, features="seeded") as server:
        check_routes(server.address, reference, features)


@pytest.mark.gpu
def test_four_stacked_members_through_the_server(reference, inputs, features):
    ensemble = write_ensemble(inputs, *(f"prevalent-{number}" for number in range(4)))
    with serving(ensemble, "--device", "cuda") as server:
        check_routes(server.address, reference, features)
