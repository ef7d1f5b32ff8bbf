"""Tiny seeded models in the pretrained ones' formats, and a site to use them in. They know no meanings."""

import json
import re
import zlib

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from vlnse.commissioning.build import current_layout
from vlnse.understanding.interpreter import Interpreter
from vlnse.understanding.meanings import LISTS, Lexicon, Meanings, listed, name_vectors
from vlnse.understanding.places import Places, Thresholds
from vlnse.understanding.spelling import Speller

MORE = """not never no instead rather than avoid keep without except then first before after via or if forget
actually sorry mean left right straight forward around past through metres feet back pass leave kitten guest
busy minutes ten lounge store way passing side aisle ward mind more up steps turn wide half u"""
WORDS = sorted(
    {*re.findall(r"\w+", " ".join(line for name in LISTS for line in listed(name))), *MORE.split()}
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def _write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["[UNK]", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))


def write_words_model(folder):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS) + 2, **SIZES)).save_pretrained(
            folder
        )
    _write_tokenizer(folder)
    return folder


def write_sights_model(folder):
    text = SIZES | {"vocab_size": len(WORDS) + 2, "max_position_embeddings": 12}
    config = transformers.SiglipConfig(
        text_config=text, vision_config=SIZES | {"image_size": 28, "patch_size": 4}
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.SiglipModel(config).save_pretrained(folder)
    processor = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 28, "width": 28}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    _write_tokenizer(folder)
    return folder


def bag_of_words(texts):
    """Texts are alike as far as they share words."""
    vectors = np.zeros((len(texts), 512), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in set(text.lower().split()) - {"the"} or {"the"}:
            vector += np.random.default_rng(zlib.crc32(word.encode())).standard_normal(len(vector))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def is_word(word):
    return word in WORDS or word[0].isdigit()


def interpreter_of(folder, sights=None):
    layout = current_layout(folder)
    names = list(layout.places)
    meanings = Meanings(bag_of_words, Lexicon.of(bag_of_words), names, name_vectors(bag_of_words, names))
    places = Places(layout, Speller(names, is_word), meanings, sights, sights and bag_of_words)
    return Interpreter(places, Thresholds())
