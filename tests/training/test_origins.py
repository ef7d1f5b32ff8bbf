import pytest
import torch

from tests.core.authors import authors_checkpoint, write_member, write_vocabulary
from tests.members import make_member
from tests.training.small_world import brief_run, brief_setup
from vlnse.base.errors import InputError
from vlnse.members.snapshot import read_header
from vlnse.models.policy import as_tensors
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
