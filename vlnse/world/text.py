"""Instructions to token ids. Every tokenizer is stored in the `tokenizers` library's JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple, TypeVar
from unicodedata import category, normalize

import numpy as np
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from vlnse.base.arrays import Ints
from vlnse.base.errors import InputError

TextKind = Literal["word-pieces", "words"]  # BERT's or XLM-RoBERTa's, and EnvDrop's
T = TypeVar("T")

XLM_ROBERTA_TOKENS = 250_002
LEAST_KNOWN = 1 / 3  # of an instruction's words
_LETTERS_AND_EMOJI = {"Ll", "Lu", "Lo", "So"}  # Unicode's categories
_SPECIAL = {"word-pieces": ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], "words": ["<PAD>", "<UNK>", "<EOS>"]}
_UNKNOWN_PIECE = " <unk>"  # SentencePiece's, as `tokenizer_from_file` stores it
_LEARNT = "learnt words"  # our key in the JSON's model, which the library ignores
_WORD = r"\p{L}\p{N}_"
_MARK = r"[!-/:-@\[-`{-~]"


@dataclass(frozen=True)
class Tokens:
    text: str
    ids: Ints  # (L,), with the opening and closing marks
    spans: Ints  # (L, 2), characters of the text; empty for those marks
    full_length: int  # before any cut

    @property
    def truncated(self) -> bool:
        return self.full_length > len(self.ids)

    @cached_property
    def words(self) -> Ints:
        """(L,): each token's place in `text.split()`, or -1 for a mark."""
        starts = [match.start() for match in re.finditer(r"\S+", self.text)]
        places = np.searchsorted(starts, self.spans[:, 0], side="right") - 1
        return np.where(self.spans[:, 1] > self.spans[:, 0], places, -1)


class Familiarity(NamedTuple):
    """How much of an instruction a vocabulary knows."""

    words: int
    unknown: list[str]  # not in the vocabulary, or only letter by letter
    doubtful: list[str]  # those, and words that are made of scraps, as gibberish is

    @property
    def is_enough(self) -> bool:
        return self.words > 0 and self.words - len(self.doubtful) >= LEAST_KNOWN * self.words


class Tokenizer:
    def __init__(self, definition: str):
        self.definition = definition
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._remembered = lru_cache(8192)(self._judge)  # instructions use few words, again and again
        self.is_sentencepiece = isinstance(model := self._tokenizer.model, models.Unigram)
        unknown = _UNKNOWN_PIECE if self.is_sentencepiece else model.unk_token
        self.unknown = int(self._tokenizer.token_to_id(unknown) or 0)
        self._spells = self.is_sentencepiece or any(each[:2] == "##" for each in self._tokenizer.get_vocab())
        self._learnt = set(
            json.loads(definition)["model"][_LEARNT] if f'"{_LEARNT}": [' in definition else ()
        )

    @cached_property
    def size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def encode(self, text: str, max_tokens: int, closed: bool = True) -> Tokens:
        """An over-long instruction loses its end. If `closed`, it keeps its closing mark."""
        encoding = self._tokenizer.encode(text)
        ids, spans = (np.array(cut(part, max_tokens, closed)) for part in (encoding.ids, encoding.offsets))
        return Tokens(text, ids, spans, len(encoding))

    def spell(self, ids: Sequence[int]) -> str:
        """For a vocabulary of whole words. It leaves out the marks, and ids that name no word."""
        words = map(self._tokenizer.id_to_token, ids)
        return " ".join(word for word in words if word and word not in (*_SPECIAL["words"], "<BOS>"))

    def familiarity(self, text: str) -> Familiarity:
        """Of the whole text, however long. Numbers and punctuation are not words."""
        parts = [(self._remembered if len(part) < 32 else self._judge)(part) for part in text.split()]
        unknown = [word for part in parts for word in part.unknown]
        doubtful = [word for part in parts for word in part.doubtful]
        return Familiarity(sum([part.words for part in parts]), unknown, doubtful)

    def having_learnt(self, texts: Iterable[str]) -> "Tokenizer":
        """For a model that trains on these. It then knows their words, even those that it has to spell."""
        spelt = {word.casefold() for text in texts for word in self.familiarity(text).unknown}
        if not spelt:
            return self
        definition = json.loads(self.definition)
        definition["model"][_LEARNT] = sorted(self._learnt | spelt)
        return Tokenizer(json.dumps(definition))

    def _judge(self, text: str) -> Familiarity:
        words, unknown, doubtful = 0, [], []
        for word, ids, pieces in self._words(text):
            if not (word.isalpha() or any(category(letter) in _LETTERS_AND_EMOJI for letter in word)):
                continue
            words += 1
            if self.is_sentencepiece and self.unknown not in ids and _may_have_short_pieces(word, pieces):
                continue
            if self.unknown not in ids and (not self._spells or word.casefold() in self._learnt):
                continue
            if self.unknown in ids or _is_spelt_out(word, pieces):
                unknown.append(word)
                doubtful.append(word)
            elif len(pieces) > 1 and pieces[0] < max(3, min(4, len(word) / 2)):  # it has no known stem
                doubtful.append(word)
        return Familiarity(words, unknown, doubtful)

    def _words(self, text: str) -> Iterator[tuple[str, Sequence[int], list[int]]]:
        """Each word or mark, with its tokens' ids and their lengths in characters."""
        parts = None
        if self.is_sentencepiece:  # it leaves the comma on "sofa,", and knows few long words in capitals
            parts = [part for part, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)]
            plain = [part.lower() if part.isupper() and len(part) > 3 else part for part in parts]
            encoding = self._tokenizer.encode(plain, is_pretokenized=True, add_special_tokens=False)
        else:
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
        rows = zip(encoding.word_ids, encoding.ids, encoding.offsets, strict=True)
        for place, group in groupby(rows, itemgetter(0)):
            _, ids, spans = zip(*group, strict=True)
            word = parts[place] if parts else text[spans[0][0] : spans[-1][1]]
            yield word, ids, [end - start for start, end in spans]


def cut(tokens: Sequence[T], max_tokens: int, closed: bool) -> Sequence[T]:
    if closed and len(tokens) > max_tokens:
        return [*tokens[: max_tokens - 1], tokens[-1]]
    return tokens[:max_tokens]


def _is_spelt_out(word: str, pieces: Sequence[int]) -> bool:
    """BERT's vocabulary has the letters of many scripts, so it can spell words that it has never met."""
    if len(pieces) == 1:
        return len(word) == 1 and not normalize("NFD", word)[0].isascii()
    return pieces.count(1) > len(pieces) / 2 and max(pieces) < 3


def _may_have_short_pieces(word: str, pieces: Sequence[int]) -> bool:
    """A word of one letter may. So may any in a script without capitals, where a letter can be a syllable."""
    return category(word[0]) == "Lo" or (word.isalpha() and len(pieces) == 1)


def tokenizer_from_file(kind: TextKind, text: str) -> Tokenizer:
    """`text` is that of the tokenizer.json that transformers writes for a BERT or an XLM-RoBERTa."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"It is not a tokenizer: {error}.") from None
    if isinstance(tokenizer.model, models.WordPiece):
        ids = tokenizer.get_vocab(with_added_tokens=False)
        return tokenizer_from_vocabulary(kind, sorted(ids, key=ids.__getitem__))
    if kind != "word-pieces" or not isinstance(tokenizer.model, models.Unigram):
        raise InputError(f"It is a {type(tokenizer.model).__name__} tokenizer, so not this architecture's.")
    # No piece is ever matched across a space, so "</s>" in an instruction stays text.
    saved = json.loads(text)
    marks = {token["content"] for token in saved["added_tokens"] if token["special"]}
    pieces = [[f" {piece}" if piece in marks else piece, score] for piece, score in saved["model"]["vocab"]]
    plain = {
        "added_tokens": [],
        "truncation": None,
        "padding": None,
        "model": saved["model"] | {"vocab": pieces},
    }
    return Tokenizer(json.dumps(saved | plain, ensure_ascii=False))


def tokenizer_from_vocabulary(kind: TextKind, vocabulary: Sequence[str]) -> Tokenizer:
    """`vocabulary` is the lines of a vocabulary file."""
    ids = {token: index for index, token in enumerate(vocabulary)}
    if missing := [token for token in _SPECIAL[kind][1:] if token not in ids]:
        raise InputError(f"The vocabulary lacks {', '.join(missing)}, so it is not this architecture's.")
    if kind == "word-pieces":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
        first, last = "[CLS]", "[SEP]"
    else:
        ids["<BOS>"] = len(vocabulary)
        tokenizer = tokenizers.Tokenizer(models.WordLevel(ids, unk_token="<UNK>"))
        first, last = "<BOS>", "<EOS>"
    tokenizer.normalizer, tokenizer.pre_tokenizer = _splitting(kind)
    # The marks are not registered as special tokens, so "[SEP]" in an instruction stays text.
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}", special_tokens=[(first, ids[first]), (last, ids[last])]
    )
    return Tokenizer(tokenizer.to_str())


def tokenizer_from_texts(kind: TextKind, texts: Iterable[str], min_count: int) -> Tokenizer:
    """A vocabulary of the whole words that `texts` use at least `min_count` times."""
    normalizer, splitter = _splitting(kind)
    counts = Counter(
        word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    common = [word for word, count in counts.most_common() if count >= min_count]
    return tokenizer_from_vocabulary(kind, _SPECIAL[kind] + common)


def _splitting(kind: TextKind) -> tuple[normalizers.Normalizer, pre_tokenizers.PreTokenizer]:
    if kind == "word-pieces":
        return normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()
    # Runs of word and of other characters, without outer white space. Then a run of nothing but
    # ASCII punctuation falls into single characters, unless it is all dots.
    runs = rf"[{_WORD}]+|[^{_WORD}\s](?:[^{_WORD}]*[^{_WORD}\s])?"
    marks = rf"(?:\A(?!\.+\z)(?={_MARK}+\z)|\G(?!\A)){_MARK}"
    return normalizers.Lowercase(), pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(runs), "removed", invert=True),
            pre_tokenizers.Split(Regex(marks), "isolated"),
        ]
    )
