import numpy as np
import pytest

from vlnse.members.vocabulary import BERT, load_tokenizer
from vlnse.training.guidance import guide_of
from vlnse.world.splits import load_split


@pytest.mark.parametrize("split", ["FGR2R_val_seen", "FGR2R_val_unseen"])
def test_every_sub_instruction_gets_its_own_word_pieces(reference, split):
    tokenizer, checked = load_tokenizer("word-pieces", BERT), 0
    for episode in load_split(reference / "r2r", split).episodes:
        if not episode.sub_instructions:
            continue
        tokens = tokenizer.encode(episode.instruction, 512)
        parts = guide_of(episode, tokens).parts
        assert (np.diff(parts[1:-1]) >= 0).all()
        for number, lemmas in enumerate(episode.sub_instructions):
            spans = tokens.spans[parts == number]
            text = episode.instruction[spans[0, 0] : spans[-1, 1]].lower()
            # Lemmas differ from their words in endings and a few irregular forms, and no more.
            assert sum(lemma[:3] in text for lemma in lemmas) >= len(lemmas) / 2, (episode.id, lemmas, text)
            assert abs(len(text.split()) - len(lemmas)) <= 1 + len(lemmas) / 3, (episode.id, lemmas, text)
        checked += 1
    assert checked > 1000
