import pytest
import torch

from tests.commands import run
from tests.core.authors import (
    authors_checkpoint,
    pretraining_file,
    write_member,
    write_vocabulary,
    write_with_logits,
)
from tests.members import make_member
from tests.training.small_world import brief_run, brief_setup, brief_trainer
from vlnse.base.errors import InputError
from vlnse.members.snapshot import load_snapshot, read_header, snapshots_of
from vlnse.models.policy import as_tensors
from vlnse.world.features import open_features
from vlnse.world.observation import pack_text


@pytest.mark.parametrize("arch", ["prevalent", "oscar"])
def test_a_bert_reads_text_as_it_does_under_transformers(world, tmp_path, arch):
    from transformers import BertConfig, BertModel

    member = make_member()
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
    bert = BertModel(BertConfig(vocab_size=member.tokenizer.size, initializer_range=0.3, **sizes)).eval()
    bert.save_pretrained(tmp_path)
    write_vocabulary(tmp_path / "vocab.txt", member)

    setup = brief_setup(world, f"arch={arch}", f"init={tmp_path}", "model.text_layers=2")
    policy, report = setup.fresh_policy(0)
    ids = setup.tokenizer.encode("walk past the sofa", 80).ids
    expected = bert(torch.from_numpy(ids)[None]).last_hidden_state
    torch.testing.assert_close(policy.eval().text(as_tensors(pack_text([ids]))), expected, rtol=0, atol=1e-5)
    assert report[0].startswith("Loaded 39 tensors")
    assert "view" in report[1].partition("Left fresh")[2]


@pytest.mark.parametrize(("arch", "last"), [("prevalent", "view.weight"), ("oscar", "pooler.weight")])
def test_pretraining_weights(world, tmp_path, arch, last):
    member = make_member(arch, hidden=128, layers=2)
    weights = authors_checkpoint(member)["vln_bert"]["state_dict"]
    pretrained = {
        "bert." + key.removeprefix("vln_bert.").removeprefix("bert."): weight
        for key, weight in weights.items()
        if key.startswith("vln_bert.") and "state_" not in key
    }
    torch.save(pretrained | {"mlmhead.predictions.bias": torch.ones(3)}, tmp_path / "pytorch_model.bin")
    write_vocabulary(tmp_path / "vocab.txt", member)
    policy, (_, fresh, unused) = brief_setup(world, f"arch={arch}", f"init={tmp_path}").fresh_policy(0)
    for key in ("text.layers.0.attention.key.weight", last):
        assert torch.equal(policy.state_dict()[key], member.policy.state_dict()[key])
    assert "next_state" in fresh
    assert "mlmhead" in unused


def test_a_member_brings_its_weights_and_its_buildings(world, tmp_path):
    first = brief_run(world, tmp_path / "first", "periods=1")[0]
    second = brief_setup(world, "arch=past-action", f"init={first}", "val_split=val_unseen:b")
    assert len(second.fresh_policy(0)[1]) == 1  # nothing left fresh, and nothing unused
    assert set(second.history().selected_on) > set(read_header(first).history.selected_on)
    with pytest.raises(InputError, match="reads word-pieces"):
        brief_setup(world, "arch=envdrop", f"init={first}")

    _, entry = write_member(tmp_path, "envdrop")
    theirs = brief_setup(
        world, "arch=envdrop", f"init={tmp_path / 'envdrop'}", f"vocab={tmp_path / entry['vocab']}"
    )
    assert theirs.history().trained_on is None


@pytest.fixture
def hamt(world, tmp_path):
    """A pre-trained HAMT, with the released file's 50 step rows, and the settings that start from it."""
    member, entry = write_member(tmp_path, "hamt", width=open_features(world.features).width, step_rows=50)
    torch.save(pretraining_file(member), tmp_path / "hamt")
    return member, (f"init={tmp_path / 'hamt'}", f"vocab={tmp_path / entry['vocab']}", "preset=paper")


def test_hamts_pretraining_file_is_fine_tuned_whole_on_features_that_end_in_logits(world, tmp_path, hamt):
    member, settings = hamt
    write_with_logits(world, tmp_path / "views.tsv")
    settings += "train_split=val_unseen:a", "val_split=val_unseen:a", "iterations=1", "periods=1"
    inputs = "--data", world.data, "--features", tmp_path / "views.tsv", "--out", tmp_path / "run"
    said = run("vlnse", "train", *inputs, *(f"--set={each}" for each in settings)).stderr
    before = member.policy.state_dict()
    assert f"Loaded {len(before)} tensors" in said and "Left fresh" not in said
    after = load_snapshot(snapshots_of(tmp_path / "run")[0], "tuned").policy.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4)
    assert not torch.equal(after["head.hidden.weight"], before["head.hidden.weight"])


def test_a_longer_table_of_steps_keeps_its_pretrained_rows(world, hamt):
    member, settings = hamt
    policy, _ = brief_setup(world, "arch=hamt", *settings, "model.step_rows=100").fresh_policy(0)
    assert torch.equal(policy.history.moves.weight[:50], member.policy.history.moves.weight)


def test_a_preset_never_freezes_random_weights(world, tmp_path, hamt):
    out, narrow = tmp_path / "run", ("model.hidden=48", "model.feed_forward=16", "model.text_layers=1")
    for settings, complaint in {
        ("preset=paper", *narrow): "stay random: history",
        (*hamt[1], "model.panorama_layers=3"): "stay random: history.layers",
        ("frozen=tokens",): "frozen matches no weight",
    }.items():
        with pytest.raises(InputError, match=complaint):
            brief_run(world, out, "arch=hamt", *settings)
    assert not out.exists()


def test_other_features_than_those_of_init_are_named(world, tmp_path):
    _, entry = write_member(tmp_path, width=20)
    setup = brief_setup(world, f"init={tmp_path / 'prevalent'}", f"vocab={tmp_path / entry['vocab']}")
    assert "trained on other view features" in setup.fresh_policy(0)[1][-1]


@pytest.mark.parametrize("arch", ["hamt", "duet", "prevalent"])
def test_freezing_the_token_embeddings_leaves_the_text_encoder_learning(world, arch):
    trainer = brief_trainer(world, f"arch={arch}", r"frozen=text\.tokens")
    trainer.learner.find_gradients(trainer.draw_batch(1), trainer.setup.features)
    text = trainer.learner.policy.text
    assert text.tokens.weight.grad is None
    assert text.positions.weight.grad.any() and text.layers[0].attention.value.weight.grad.any()
