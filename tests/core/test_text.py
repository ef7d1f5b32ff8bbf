import json
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlnse.base.errors import InputError
from vlnse.members import vocabulary
from vlnse.members.vocabulary import load_tokenizer
from vlnse.world.text import tokenizer_from_texts, tokenizer_from_vocabulary

BERT = tokenizer_from_vocabulary(
    "word-pieces", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "walk", "##ing", "cafe", "."]
)


def test_word_pieces_are_lower_case_and_unaccented():
    tokens = BERT.encode("Walking  CAFÉ. zebra", 80)
    assert tokens.ids.tolist() == [2, 4, 5, 6, 7, 1, 3]
    assert tokens.words.tolist() == [-1, 0, 0, 1, 1, 2, -1]


def test_a_cut_instruction_keeps_its_closing_mark():
    assert not BERT.encode("walk walk", 4).truncated
    tokens = BERT.encode("walk walk .", 4)
    assert (tokens.ids.tolist(), tokens.truncated, tokens.full_length) == ([2, 4, 4, 3], True, 5)


def test_marks_in_an_instruction_stay_text():
    assert BERT.encode("[SEP] [CLS]", 80).ids.tolist() == [2, 1, 1, 1, 1, 1, 1, 3]


def test_the_other_kind_of_vocabulary_is_refused():
    with pytest.raises(InputError, match=r"lacks \[UNK\]"):
        tokenizer_from_vocabulary("word-pieces", ["<PAD>", "<UNK>", "<EOS>"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("abZé7_ \t\r\n.,!?'\"()-/\\…", max_size=24))
def test_envdrop_splits_text_by_its_rule(text):
    expected = []
    for run in filter(None, map(str.strip, re.findall(r"\w+|\W+", text.lower()))):
        is_marks = set(run) <= set(string.punctuation) and set(run) != {"."}
        expected += list(run) if is_marks else [run]
    vocabulary = ["<PAD>", "<UNK>", "<EOS>", *dict.fromkeys(expected)]
    ids = tokenizer_from_vocabulary("words", vocabulary).encode(text, 80).ids.tolist()
    assert ids == [len(vocabulary), *map(vocabulary.index, expected), 2]


def test_rare_words_are_left_out_of_a_new_vocabulary():
    tokenizer = tokenizer_from_texts("words", ["go left", "Go right"], min_count=2)
    assert tokenizer.encode("go left", 80).ids.tolist() == [4, 3, 1, 2]


def test_a_cut_instruction_may_lose_its_closing_mark_too():
    assert BERT.encode("walk walk . .", 4, closed=False).ids.tolist() == [2, 4, 4, 7]
    assert BERT.encode("walk .", 4, closed=False).ids.tolist() == [2, 4, 7, 3]


def test_a_word_that_is_spelt_letter_by_letter_is_unknown():
    letters = [prefix + letter for letter in "qxzжк" for prefix in ("", "##")]
    pieces = tokenizer_from_vocabulary(
        "word-pieces", ["[UNK]", "[CLS]", "[SEP]", "walk", "##s", "a", "2", *letters]
    )
    found = pieces.familiarity("Walks a qxz, 2 ж жк zebra 🙂")
    assert (found.words, found.unknown) == (7, ["qxz", "ж", "жк", "zebra", "🙂"])
    assert not found.is_enough
    assert pieces.familiarity("walk qxz").is_enough


NOT_ENGLISH = [
    "走过沙发，在楼梯处左转，然后在门口停下。",  # noqa: RUF001
    "Пройдите мимо дивана, поверните налево и остановитесь у двери.",  # noqa: RUF001
    "امش عبر القاعة وتوقف عند الحوض",
    "🚶🛋️⬅️🛑",
    "asdf qwer zxcv jklh uiop",
    "\u200b\u200b\u200b",
    "... !",
]


@pytest.fixture(params=["word-pieces", "words"])
def published(request, reference):
    envdrop = reference / "r2r" / "envdrop_train_vocab.txt"
    return load_tokenizer(request.param, envdrop if request.param == "words" else vocabulary.BERT)


def test_the_published_vocabularies_know_english_and_nothing_else(published, reference):
    assert not [text for text in NOT_ENGLISH if published.familiarity(text).is_enough]
    files = (json.loads(path.read_text()) for path in (reference / "r2r").glob("R2R_*.json"))
    texts = [text for items in files for item in items for text in item["instructions"]]
    rxr = map(json.loads, (reference / "cases" / "rxr_sample.jsonl").read_text().splitlines())
    texts += [item["instruction"] for item in rxr if item["language"].startswith("en")]
    assert len(texts) > 20_000
    assert [text for text in texts if not published.familiarity(text).is_enough] == []
