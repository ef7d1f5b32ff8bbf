"""HAMT's RxR checkpoint, which reads XLM-RoBERTa's tokens."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.commands import run, run_json
from tests.core.authors import authors_checkpoint, write_ensemble
from tests.members import WORDS, make_member
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.members.vocabulary import XLM_ROBERTA, load_tokenizer
from vlnse.models.policy import as_tensors
from vlnse.training.site_words import with_words
from vlnse.world.features import open_features
from vlnse.world.observation import pack_text
from vlnse.world.splits import load_split
from vlnse.world.text import XLM_ROBERTA_TOKENS

HINDI = "दाईं ओर मुड़ें और सीढ़ियों से ऊपर जाएँ, फिर सोफे के पास रुक जाएँ।"
TELUGU = "మీరు ఎడమ వైపు తిరిగి మెట్లు ఎక్కి, తలుపు దగ్గర ఆగండి."


def write_sentencepiece(path, words):
    """A tokenizer.json in the form of XLM-RoBERTa's."""
    marks, letters = ["<s>", "<pad>", "</s>", "<unk>"], sorted({*"▁<>/sqxz", *"".join(words)})
    pieces = [(mark, 0) for mark in marks] + [(f"▁{word}", -1) for word in words]
    tokenizer = Tokenizer(models.Unigram(pieces + [(letter, -5) for letter in letters], unk_id=3))
    tokenizer.add_special_tokens(marks)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(path))
    return load_tokenizer("word-pieces", path)


def test_sentencepiece_keeps_marks_as_text_and_names_unknown_words(tmp_path):
    pieces = write_sentencepiece(tmp_path / "tokenizer.json", ["walk", "sofa", ",", "в"])
    tokens = pieces.encode("walk sofa, </s>", 80)
    assert tokens.ids[:3].tolist() == [0, 4, 5] and tokens.ids.tolist().index(2) == len(tokens.ids) - 1
    assert tokens.words.tolist() == [-1, 0, 1, 1, 2, 2, 2, 2, 2, -1]
    assert pieces.familiarity("WALK в sofa, qxz/sofa ж.").unknown == ["qxz", "ж"]
    assert with_words(pieces, "word-pieces", ["qxz"]) is pieces
    assert load_tokenizer("word-pieces", tmp_path).definition == pieces.definition


def test_only_berts_and_sentencepieces_files_are_taken(tmp_path):
    bert, path = make_member().tokenizer, tmp_path / "tokenizer.json"
    path.write_text(bert.definition)
    assert load_tokenizer("word-pieces", path).definition == bert.definition
    for text, complaint in {
        Tokenizer(models.BPE()).to_str(): "a BPE tokenizer",
        "{}": "not a tokenizer",
    }.items():
        path.write_text(text)
        with pytest.raises(InputError, match=complaint):
            load_tokenizer("word-pieces", path)


def test_it_walks_alike_in_eval_and_from_an_exported_bundles_server(world, tmp_path):
    texts = [episode.instruction for episode in load_split(world.data, "val_unseen:a").episodes]
    pieces = write_sentencepiece(tmp_path / "tokenizer.json", sorted({*" ".join([WORDS, *texts]).split()}))
    member = make_member("hamt", width=open_features(world.features).width, vocab_size=pieces.size)
    torch.save(authors_checkpoint(member), tmp_path / "hamt")
    ensemble = write_ensemble(tmp_path, {"path": "hamt", "vocab": ".", "no_lang_ca": True, "max_moves": 2})
    run("vlnse-export", "--ensemble", ensemble)
    command = "vlnse", "eval", "--data", world.data, "--features", world.features, "--split", "val_unseen:a"
    with serving(tmp_path / "best.bundle") as server:
        served = run_json(*command, "--server", server.address)
    assert served == run_json(*command, "--ensemble", ensemble)
    assert served["tl"] > 0 and served["unfamiliar"] == 0


def test_its_text_encoder_has_xlm_robertas_epsilon():
    from transformers import BertConfig, BertModel

    from vlnse.training.origins import _PLAIN_BERT

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
    bert = BertModel(BertConfig(vocab_size=XLM_ROBERTA_TOKENS, layer_norm_eps=1e-5, **sizes)).eval()
    text = make_member("hamt", hidden=8, vocab_size=XLM_ROBERTA_TOKENS).policy.text
    text.load_state_dict(
        {key: bert.state_dict()[_PLAIN_BERT.theirs(f"text.{key}")] for key in text.state_dict()}
    )
    ids = torch.tensor([0, 5, 250_000, 2])
    expected = bert(ids[None]).last_hidden_state
    torch.testing.assert_close(text(as_tensors(pack_text([ids.numpy()]))), expected, rtol=0, atol=1e-5)


def test_the_published_checkpoint_needs_no_settings_and_reads_its_three_languages(reference, tmp_path):
    from huggingface_hub import hf_hub_download

    member = make_member("hamt", hidden=8, width=512, vocab_size=XLM_ROBERTA_TOKENS)
    torch.save(authors_checkpoint(member), tmp_path / "best_val_unseen")
    found = load_member(MemberEntry(path=str(tmp_path / "best_val_unseen")))
    assumed = "no_lang_ca True", "max_tokens 250", "max_moves 20", f"vocab {XLM_ROBERTA}", "features clip-b32"
    assert found.assumptions == ("arch hamt", *assumed)

    lines = (reference / "cases" / "rxr_sample.jsonl").read_text().splitlines()
    texts = [HINDI, TELUGU, *(json.loads(line)["instruction"] for line in lines)]
    published = Tokenizer.from_file(hf_hub_download(XLM_ROBERTA, "tokenizer.json"))
    for text in texts:
        assert found.tokenizer.encode(text, 10_000).ids.tolist() == published.encode(text).ids
        assert found.tokenizer.familiarity(text).unknown == []
    assert found.tokenizer.familiarity("Go to the zqxj room.").unknown == ["zqxj"]
    assert not found.tokenizer.familiarity("asdf qwer zxcv jklh uiop").is_enough
