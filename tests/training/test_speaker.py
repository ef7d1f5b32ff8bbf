"""The speaker, and back-translation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import refusal, run
from tests.core.authors import write_vocabulary
from tests.training.small_world import brief_trainer
from vlnse.base.errors import InputError
from vlnse.speaker.augment import new_paths
from vlnse.speaker.bleu import bleu
from vlnse.speaker.model import look_along
from vlnse.speaker.speaker import KEYS, SPEAKER, load_speaker
from vlnse.training import speaker_trainer
from vlnse.training.config import read_config_file
from vlnse.world.features import open_features
from vlnse.world.splits import load_split


@pytest.fixture(scope="module")
def spoken(world, tmp_path_factory):
    """A folder with a speaker's run, and the split that it wrote."""
    folder, inputs = tmp_path_factory.mktemp("speaker"), ("--data", world.data, "--features", world.features)
    run("vlnse", "speaker", *inputs, "--preset", "tiny", "--out", folder / "run")
    run(
        "vlnse", "augment", *inputs, "--speaker", folder / "run", "--paths", 200, "--out", folder / "new.json"
    )
    return folder


def test_it_names_the_goals_of_paths_that_it_has_never_seen(spoken, world):
    entries = json.loads((spoken / "new.json").read_text())
    known = {(each.scan, each.path[0], each.path[-1]) for each in load_split(world.data, "train").episodes}
    assert len(entries) == 200
    assert all(each["machine_written"] and 3 <= len(each["path"]) <= 4 for each in entries)
    assert not known & {(each["scan"], each["path"][0], each["path"][-1]) for each in entries}
    assert np.mean([each["instructions"][0].endswith(f"{each['path'][-1]} .") for each in entries]) > 0.8


@pytest.mark.parametrize("temperature", [0.7, 2.0])
def test_words_are_drawn_by_their_probabilities(spoken, world, temperature):
    speaker, features = load_speaker(spoken / "run"), open_features(world.features)
    network, (first, last) = speaker.network.eval(), speaker.tokenizer.encode("", 2).ids.tolist()
    paths = look_along(new_paths(load_split(world.data, "train"), 1, seed=0) * 2000, features, "cpu")
    scores = network(torch.tensor([[first]]), network.read(paths)[:1], paths.mask[:1])[0].detach().flatten()
    scores[speaker.tokenizer.unknown] = -torch.inf
    torch.manual_seed(0)
    written = network.write(paths, first, last, speaker.tokenizer.unknown, temperature)
    shares = np.bincount([[*row, last][0] for row in written], minlength=len(scores)) / len(written)
    np.testing.assert_allclose(shares, (scores / temperature).softmax(0), atol=0.035)
    assert len(set(map(tuple, written))) > 5


def test_augment_replaces_only_its_own_files(spoken, world):
    inputs = ("--data", world.data, "--features", world.features, "--speaker", spoken / "run")
    assert "would be lost" in refusal("vlnse", "augment", *inputs, "--out", world.data / "R2R_train.json")


def test_the_speaker_rewrites_augmented_batches_under_the_followers_dropout(spoken, world):
    settings = (
        "arch=envdrop",
        f"augmented={spoken / 'new.json'}",
        "feature_dropout=0.5",
        "augmented_ratio=2",
    )
    plain, rewritten = (
        brief_trainer(world, *settings),
        brief_trainer(world, *settings, f"speaker={spoken / 'run'}"),
    )
    assert [rewritten.draw_batch(number).channels is None for number in (1, 2, 3, 4)] == [
        True,
        False,
        False,
        True,
    ]
    before, after = plain.draw_batch(2), rewritten.draw_batch(2)
    paths = [(task.graph, task.episode) for task in before.tasks]
    expected = rewritten.speaker.describe(paths, plain.setup.features, after.channels)
    assert (
        [task.episode.instruction for task in after.tasks]
        == expected
        != [each.instruction for _, each in paths]
    )
    assert np.isfinite(rewritten.learner.learn(after, plain.setup.features, 1e-3)["imitation"])


def test_a_path_is_read_alike_in_any_batch_and_from_the_authors_format(spoken, world, tmp_path):
    speaker, features = load_speaker(spoken / "run"), open_features(world.features)
    saved = {
        "encoder": {"state_dict": {}},
        "decoder": {"state_dict": {"baseline_projection.0.bias": torch.ones(2)}},
    }
    for key, weight in speaker.network.state_dict().items():
        part, name = KEYS.theirs(key).split("/")
        saved[part]["state_dict"][name] = weight
    torch.save(saved, tmp_path / "best_val_unseen_bleu")
    write_vocabulary(tmp_path / "vocab.txt", speaker)
    with pytest.raises(InputError, match="does not carry its vocabulary"):
        load_speaker(tmp_path / "best_val_unseen_bleu")
    theirs = load_speaker(tmp_path / "best_val_unseen_bleu", tmp_path / "vocab.txt")

    paths = new_paths(load_split(world.data, "val_unseen"), 12, seed=0)
    assert len({len(episode.path) for _, episode in paths}) > 1
    together = speaker.network.read(look_along(paths, features, "cpu"))
    for row, path in enumerate(paths):
        [alone] = theirs.network.read(look_along([path], features, "cpu"))
        torch.testing.assert_close(alone, together[row, : len(alone)], rtol=0, atol=1e-5)
    assert theirs.describe(paths, features) == speaker.describe(paths, features)


def test_an_interrupted_speaker_resumes_to_the_same_weights(world, tmp_path, monkeypatch):
    def train(name):
        settings = {
            "iterations": 4,
            "validate_every": 2,
            "val_split": "val_unseen:a",
            "model": {"dropout": 0.2},
        }
        speaker_trainer.train_speaker(
            "tiny", settings, world.data, open_features(world.features), tmp_path / name, "cpu"
        )
        return (tmp_path / name / "state.safetensors").read_bytes()

    def interrupted(trainer, iteration, rate, learn=speaker_trainer.SpeakerTrainer.learn):
        if iteration == 4:
            raise KeyboardInterrupt
        return learn(trainer, iteration, rate)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(speaker_trainer.SpeakerTrainer, "learn", interrupted)
        train("broken")
    run, inputs = tmp_path / "broken", ("--data", world.data, "--features", world.features)
    assert not (run / SPEAKER).exists()
    assert "has had 2 of its 4 iterations" in refusal(
        "vlnse", "augment", *inputs, "--speaker", run, "--out", tmp_path / "new.json"
    )
    assert train("broken") == train("whole")
    assert (run / SPEAKER).read_bytes() == (tmp_path / "whole" / SPEAKER).read_bytes()


def test_a_run_that_0_2_0_left_unfinished_is_refused_and_resumes(tmp_path):
    """It was stopped after 2 iterations, with its best weights in the speaker's file only."""
    released = Path(__file__).parents[1] / "released"
    stored, run = released / "0.2.0/stopped-speaker", tmp_path / "run"
    shutil.copytree(stored, run)
    for path in (run, run / SPEAKER):
        with pytest.raises(InputError, match="has had 2 of its 6"):
            speaker_trainer.finished_speaker(path)
    inputs = released / "0.1.0/data", open_features(released / "0.1.0/views.hdf5")
    speaker_trainer.train_speaker("tiny", read_config_file(run / "run.json"), *inputs, run, "cpu")

    logs = EventAccumulator(str(run / "logs")).Reload()
    perplexities = {event.step: event.value for event in logs.Scalars("validation/perplexity")}
    assert perplexities == pytest.approx({4: 31.85, 6: 31.61}, abs=0.1)  # as 0.2.0 went on to print
    # Its BLEU stays at 0, so no later weights beat the stored ones.
    kept, before = speaker_trainer.finished_speaker(run), load_speaker(stored)
    torch.testing.assert_close(kept.network.state_dict(), before.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"periods": 2}, "periods"),
        ({"snapshots": "restart"}, "snapshots"),
        ({"learning_rate": 1e30, "iterations": 3}, "not finite at iteration"),
    ],
)
def test_mistaken_settings_are_explained(world, tmp_path, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        speaker_trainer.train_speaker(
            "tiny", settings, world.data, open_features(world.features), tmp_path, "cpu"
        )
    assert not (tmp_path / SPEAKER).exists()


def test_bleu_on_paper():
    assert bleu([[1, 2, 3, 4, 5]], [[[9], [1, 2, 3, 4, 5]]]) == pytest.approx(100)
    expected = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25 * np.exp(1 - 6 / 5)
    assert bleu([[1, 2, 3, 4, 4]], [[[1, 2, 3, 4, 5, 6]]]) == pytest.approx(expected)
    assert bleu([[1, 2]], [[[1, 2, 3, 4]]]) == 0
