"""Each of the authors' keys goes to the right weight of ours, without the reference data.

The other tests write their checkpoints through the very map that reads them, so a mistake in it cancels out.
Here each tensor is noise seeded by the authors' name for it, so the scores tell where it went. They were
recorded while the parity tests held. After a deliberate change, and with those passing, record them again
with `python -m tests.core.test_key_maps`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.core.authors import authors_checkpoint, write_member, write_vocabulary
from tests.core.test_arithmetic import seed_by_name, walk_scores, write_recorded
from tests.members import make_member
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.models.registry import architecture
from vlnse.speaker.speaker import load_speaker

RECORDED = Path(__file__).with_name("recorded_checkpoint_scores.json")
SWAPS = {  # of like shapes, so that only their values tell them apart
    "prevalent": ("readers.#.output.", "layers.#.attention.output."),
    "oscar": ("text.layers.#.attention.norm.", "text.layers.#.feed_forward.norm."),
    "envdrop": ("view_query.", "candidate_query."),
    "hamt": ("layers.#.attention.output.", "word_layers.#.attention.output."),
    "duet": ("panorama.#.attention.norm.", "panorama.#.feed_forward.norm."),
}


def checkpoint_scores(folder, arch):
    member, entry = write_member(folder, arch, hidden=128, layers=2)
    saved = authors_checkpoint(member)
    seed_by_name(
        (f"{part}/{key}", weight) for part in saved for key, weight in saved[part]["state_dict"].items()
    )
    torch.save(saved, folder / entry["path"])
    return walk_scores(load_member(MemberEntry(**entry, max_tokens=8).resolved(folder)))


@pytest.mark.parametrize("arch", SWAPS)
def test_the_scores_are_those_recorded_and_two_swapped_keys_change_them(tmp_path, monkeypatch, arch):
    expected = json.loads(RECORDED.read_text())[arch]
    np.testing.assert_allclose(checkpoint_scores(tmp_path, arch), expected, rtol=0, atol=2e-5)

    names, pair = architecture(arch).checkpoint.names, SWAPS[arch]
    for ours, theirs in zip(pair, [names[name] for name in reversed(pair)], strict=True):
        monkeypatch.setitem(names, ours, theirs)
    assert np.abs(checkpoint_scores(tmp_path, arch) - expected).max() > 1e-3


def test_a_speaker_of_the_authors_modules_loads(tmp_path):
    """No two of these have one shape, so a swapped key cannot load."""
    follower, nn = make_member("envdrop"), torch.nn
    words, view, hidden = follower.tokenizer.size, 32 + 128, 24

    def attention(width):
        shapes = {"linear_in": (hidden, width), "linear_out": (width + hidden, hidden)}
        return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

    parts = {
        "encoder": {
            "lstm": nn.LSTM(view, hidden // 2, bidirectional=True),
            "attention_layer": attention(view),
            "post_lstm": nn.LSTM(hidden, hidden // 2, bidirectional=True),
        },
        "decoder": {
            "embedding": nn.Embedding(words, 10),
            "lstm": nn.LSTM(10, hidden),
            "attention_layer": attention(hidden),
            "projection": nn.Linear(hidden, words),
        },
    }
    saved = {part: {"state_dict": nn.ModuleDict(layers).state_dict()} for part, layers in parts.items()}
    torch.save(saved, tmp_path / "speaker")
    write_vocabulary(tmp_path / "vocab.txt", follower)
    config = load_speaker(tmp_path / "speaker", tmp_path / "vocab.txt").network.config
    assert (config.feature_width, config.hidden, config.embedding) == (32, hidden, 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_recorded(RECORDED, {arch: checkpoint_scores(Path(folder), arch) for arch in SWAPS})
