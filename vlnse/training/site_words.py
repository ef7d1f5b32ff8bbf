"""A site's names for its places are often new to a vocabulary, which then grows to take them."""

import json
from collections.abc import Iterable
from dataclasses import replace

import torch

from vlnse.models.policy import Policy
from vlnse.training.origins import Origin
from vlnse.world.text import TextKind, Tokenizer, tokenizer_from_texts


def with_words(tokenizer: Tokenizer, kind: TextKind, texts: Iterable[str]) -> Tokenizer:
    """New words come last, so the old keep their ids. Words that BERT can spell stay spelt."""
    definition = json.loads(tokenizer.definition)
    vocabulary = definition["model"]["vocab"]
    unknown = vocabulary[definition["model"]["unk_token"]]
    used = json.loads(tokenizer_from_texts(kind, texts, 1).definition)["model"]["vocab"]
    new = [word for word in used if word not in vocabulary and unknown in tokenizer.encode(word, 1000).ids]
    if not new:
        return tokenizer
    vocabulary |= {word: number for number, word in enumerate(new, tokenizer.size)}
    return Tokenizer(json.dumps(definition))


def with_new_rows(origin: Origin, policy: Policy, size: int) -> Origin:
    """Its word embeddings grow to a vocabulary of `size`, with the policy's fresh rows for the new words."""
    weights, known = dict(origin.weights), origin.tokenizer.size
    for key, fresh in policy.state_dict().items():
        name = origin.keys.theirs(key) if origin.keys else key
        if (
            name in weights
            and fresh.shape[:1] == (size,)
            and weights[name].shape == (known, *fresh.shape[1:])
        ):
            weights[name] = torch.cat([weights[name], fresh[known:]])
    return replace(origin, weights=weights)
