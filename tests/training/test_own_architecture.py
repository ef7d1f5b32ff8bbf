"""A user's own model, made of torch's stock layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from examples.bag_of_words import BagOfWords
from tests.core.authors import write_ensemble
from tests.training.small_world import brief_run
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse_export.bundling import export_ensemble


class StockLayers(BagOfWords):
    arch = "stock"

    def __init__(self, config):
        super().__init__(config)
        self.reader = nn.TransformerEncoderLayer(config.hidden, 2, config.hidden, batch_first=True)
        self.attention = nn.MultiheadAttention(config.hidden, 2, batch_first=True)
        self.cell = nn.GRUCell(config.hidden, config.hidden)

    def encode(self, text):
        words = self.reader(
            functional.embedding(text.slots, self.tokens(text.tokens)), src_key_padding_mask=~text.mask
        )
        return {"words": words, "is_word": text.mask.clone()}, {"state": words[:, 0].tanh()}

    def step(self, memory, state, seen):
        words = memory["words"]
        heard, _ = self.attention(state["state"][:, None], words, words, key_padding_mask=~memory["is_word"])
        return super().step(memory, {"state": self.cell(heard[:, 0], state["state"])}, seen)


class BeyondOnnx(BagOfWords):
    arch = "beyond"

    def step(self, memory, state, seen):
        return super().step(memory, {"state": torch.special.bessel_j0(state["state"].detach())}, seen)


@pytest.fixture(autouse=True)
def named(monkeypatch):
    module = "tests.training.test_own_architecture"
    monkeypatch.setenv("VLNSE_ARCHITECTURES", f"{module}:StockLayers,{module}:BeyondOnnx")


def test_stock_layers_are_exported(world, tmp_path, capfd):
    [snapshot] = brief_run(world, tmp_path / "run", "arch=stock", "periods=1")
    manifest = export_ensemble(write_ensemble(tmp_path, str(snapshot)), tmp_path / "bundle")
    assert load_bundle(tmp_path / "bundle").id == manifest.id
    printed = capfd.readouterr()
    assert not printed.out and "refuse" not in printed.err and printed.err.count("\n") < 8


def test_one_that_cannot_be_exported_is_told_so_before_it_trains(world, tmp_path, capfd):
    [snapshot] = brief_run(world, tmp_path / "run", "arch=beyond", "periods=1")
    before_training = capfd.readouterr().err.partition("Iteration")[0]
    assert "cannot be exported to ONNX" in before_training and "bessel_j0" in before_training
    assert before_training.count("\n") < 8
    with pytest.raises(InputError, match="cannot be exported to ONNX"):
        export_ensemble(write_ensemble(tmp_path, str(snapshot)), tmp_path / "bundle")
