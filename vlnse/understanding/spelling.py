"""Finding a site's names in what a person typed, however they were spaced or mistyped."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jellyfish import damerau_levenshtein_distance, metaphone

from vlnse_client.robot.words import plain

DETERMINERS = ("the", "a", "an", "my", "your", "our", "his", "her", "their")
_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())}
_DIGITS |= {"thirty": "30", "forty": "40", "fifty": "50"}
_BREAK = re.compile(r"[,;:!?()\n\u2014\u2026]|\.(?!\d)|\s-+\s")
_DECIMAL = re.compile(r"(\d*\.\d+|(?<![\d,])\d+,\d\d?(?![\d,]))")
_LONG = 9  # letters, from which a name may have two slips


class Mention(NamedTuple):
    start: int  # the words that it takes
    end: int
    name: str


def words_of(text: str) -> list[str]:
    """In lower case, with numbers in digits, and a comma wherever punctuation parts two clauses."""
    words: list[str] = []
    for number, piece in enumerate(_DECIMAL.split(text)):
        if number % 2:
            words.append(piece.replace(",", "."))
            continue
        for place, clause in enumerate(_BREAK.split(piece)):
            words += [","] * (place > 0) + [_DIGITS.get(word, word) for word in plain(clause).split()]
    return words


def bare(name: str) -> list[str]:
    """A name's words, without its article."""
    words = [word for word in words_of(name) if word != ","]
    return words[1:] if words[1:] and words[0] == "the" else words


class Speller:
    def __init__(self, names: Iterable[str], is_word: Callable[[str], bool]) -> None:
        """`is_word` knows English. A real word is never taken for a slip: a kitten is no kitchen."""
        self.is_word = is_word
        self._words = {name: bare(name) for name in names}
        self._joined = {"".join(words): name for name, words in self._words.items()}
        self._most_words = 1 + max(map(len, self._words.values()), default=0)

    def mentions(self, words: Sequence[str]) -> list[Mention]:
        """In order. Of two that overlap, the one with fewer slips wins, and then the longer."""
        found = [
            (match[0], start - end, Mention(start, end, match[1]))
            for start in range(len(words))
            for end in range(start + 1, min(start + self._most_words, len(words)) + 1)
            if "," not in words[start:end] and (match := self._match(words[start:end]))
            # "Exit the kitchen" does not name the exit.
            if end == len(words) or words[end] not in DETERMINERS or (start and words[start - 1] == "the")
        ]
        chosen: list[Mention] = []
        for *_, mention in sorted(found):
            if all(mention.end <= other.start or other.end <= mention.start for other in chosen):
                chosen.append(mention)
        return sorted(chosen)

    def alike(self, words: Sequence[str]) -> list[str]:
        """Names that sound the same, or differ by a letter. They are worth offering, but are only guesses."""
        typed = "".join(words)
        return [
            name
            for joined, name in self._joined.items()
            if damerau_levenshtein_distance(typed, joined) <= 1 or metaphone(typed) == metaphone(joined) != ""
        ]

    def _match(self, words: Sequence[str]) -> tuple[int, str] | None:
        typed = "".join(words)
        for form in (typed, *([f"{typed}s", typed.removesuffix("s")] if len(typed) > 3 else [])):
            if name := self._joined.get(form):
                return 0, name
        if all(map(self.is_word, words)) or len(typed) < 4:
            return None
        near = sorted(
            (slips, name)
            for joined, name in self._joined.items()
            if abs(len(joined) - len(typed)) <= 2
            and (slips := damerau_levenshtein_distance(typed, joined)) <= 1 + (len(joined) >= _LONG)
            and _labels(words) == _labels(self._words[name])
        )
        return near[0] if near and (len(near) == 1 or near[0][0] < near[1][0]) else None


def _labels(words: Sequence[str]) -> list[str]:
    """What tells aisle 1 from aisle 7, or ward A from ward B. One slip there is another place."""
    return [label for word in words for label in ([word] if len(word) == 1 else re.findall(r"\d+", word))]
