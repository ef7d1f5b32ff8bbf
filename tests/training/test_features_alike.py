"""Every command that runs members reads --features by the same rules."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.members import make_member
from vlnse.cli import main
from vlnse.demo.houses import FEATURE_WIDTH, write_world
from vlnse.members.snapshot import save_snapshot
from vlnse.speaker.model import SpeakerConfig, SpeakerNetwork
from vlnse.speaker.speaker import Speaker
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import LOGITS, open_features, write_tsv
from vlnse.world.splits import load_split
from vlnse.world.text import tokenizer_from_texts
from vlnse_export.cli import main as export

ON_A_SPLIT = "--ensemble {inputs}/two.json --split val_unseen"
COMMANDS = {
    "augment": "--speaker {inputs}/speaker.safetensors --paths 2 --out new.json",
    "calibrate": ON_A_SPLIT,
    "distill": "--ensemble {inputs}/two.json --iterations 1 --set batch=2 --set frozen=null --out student",
    "eval": ON_A_SPLIT,
    "export": ON_A_SPLIT + " --out two.bundle",
    "report": ON_A_SPLIT + " --line-points 0 --out page.html",
    "search": "{inputs}/two.json --split val_unseen",
}
FURTHER = {"train": "--init {inputs}/two.json --preset tiny --iterations 1 --set periods=1 --out run"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    world = write_world(folder, houses=1, unseen=2)
    splits, plain = (
        [load_split(world.data, name) for name in ("train", "val_unseen")],
        open_features(world.features),
    )
    places = [
        (scan, place) for split in splits for scan in split.scans for place in split.graphs[scan].viewpoints
    ]
    for name, added in [("logits", LOGITS), ("wider", 8)]:
        rows = ((*place, np.pad(plain.panorama(*place), [(0, 0), (0, added)], "edge")) for place in places)
        write_tsv(folder / f"{name}.tsv", rows)

    named = FeatureIdentity(width=FEATURE_WIDTH, name="places365")
    texts = [episode.instruction for split in splits for episode in split.episodes]
    pieces, words = (tokenizer_from_texts(kind, texts, 1) for kind in ("word-pieces", "words"))
    for seed in range(2):
        member = make_member(seed=seed, vocab_size=pieces.size, max_moves=3)
        save_snapshot(folder / f"{seed}.safetensors", replace(member, features=named, tokenizer=pieces))
    (folder / "two.json").write_text(json.dumps({"members": ["0.safetensors", "1.safetensors"]}))
    network = SpeakerNetwork(
        SpeakerConfig(feature_width=FEATURE_WIDTH, vocab_size=words.size, hidden=16, embedding=8)
    )
    Speaker(network, words, named).save(folder / "speaker.safetensors", network.state_dict())
    return folder


@pytest.fixture
def error_of(command, inputs, tmp_path, monkeypatch):
    """Runs a command on a file of features. None if it succeeds."""

    def run(features, *options):
        own = [each.format(inputs=inputs) for each in (COMMANDS | FURTHER)[command].split()]
        shared = ["--data", str(inputs / "data"), "--features", str(inputs / features), *options]
        monkeypatch.setattr(sys, "argv", ["vlnse", *[command] * (command != "export"), *own, *shared])
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SystemExit) as ending:
            (export if command == "export" else main)()
        return ending.value.code or None

    return run


@pytest.mark.parametrize("command", COMMANDS | FURTHER)
def test_logits_that_the_members_never_read_are_left_out(command, error_of, capsys):
    # Seeded members give a calibration nothing to fit, which it finds only after it has walked the split.
    assert error_of("logits.tsv") == (error_of("features.tsv") if command == "calibrate" else None)
    assert capsys.readouterr().err.count("first 32 values, without the 1,000 logits") == 1


@pytest.mark.parametrize("command", COMMANDS)  # further training may take other features
def test_other_features_are_refused_in_the_same_words(error_of):
    assert "40 wide, but the members need 32" in error_of("wider.tsv")
    assert "too few to end in 1,000 logits" in error_of("features.tsv", "--drop-logits")
    for file in ("features.tsv", "logits.tsv"):
        assert "they are 'places365' and 'imagenet'" in error_of(file, "--features-name", "imagenet")
