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
    if tokenizer.is_sentencepiece:  # which spells any word
        return tokenizer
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
    """Its tables of words and of steps grow to the policy's, which gives fresh rows for the new entries."""
    weights, layers = dict(origin.weights), dict(policy.named_modules())
    for key, fresh in policy.state_dict().items():
        name = origin.name_of(key)
        if name not in weights or not fresh.ndim or weights[name].shape[1:] != fresh.shape[1:]:
            continue
        known = len(weights[name])
        is_table = isinstance(layers[key.rpartition(".")[0]], torch.nn.Embedding)
        # Rows of words fit only if they are of the origin's own vocabulary.
        can_grow = known == origin.tokenizer.size if len(fresh) == size else is_table
        if can_grow:
            weights[name] = torch.cat([weights[name], fresh[known:]])
    return replace(origin, weights=weights)
