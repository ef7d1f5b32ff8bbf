"""An instruction as an ensemble's members read it, and the reasons to refuse one."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlnse.base.errors import InputError
from vlnse.ensemble.spec import MemberSpec
from vlnse.world.text import Tokenizer, Tokens

_NAMED_WORDS, _NAMED_LETTERS = 8, 40  # in a refusal


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    tokens: tuple[Tokens, ...]  # for each member
    unknown_words: list[str]  # that some member does not know, in order and without repeats
    unfamiliar: str | None  # why a member knows too little of it to navigate by it

    @property
    def truncated(self) -> bool:
        return any(tokens.truncated for tokens in self.tokens)

    @property
    def length(self) -> int:
        return max(len(tokens.ids) for tokens in self.tokens)

    @property
    def words(self) -> list[str]:
        return self.text.split()


def read_instruction(
    text: str, members: Sequence[MemberSpec], tokenizers: Sequence[Tokenizer], truncate: bool
) -> Instruction:
    if not text.strip():
        raise InputError("The instruction is blank.")
    # Snapshots of one run share a tokenizer, and so this work.
    readers = [
        (own, each.max_tokens, each.closes_cut_text) for own, each in zip(tokenizers, members, strict=True)
    ]
    read = {reader: reader[0].encode(text, *reader[1:]) for reader in dict.fromkeys(readers)}
    for tokens in read.values():
        if tokens.truncated and not truncate:
            raise InputError(
                f"The instruction has {tokens.full_length} tokens, and the members were trained for "
                f"{len(tokens.ids)}. Cutting it loses its end, which is where the goal is. "
                "Shorten it, or pass truncate=True."
            )
    known = [tokenizer.familiarity(text) for tokenizer in dict.fromkeys(tokenizers)]
    unknown = list(dict.fromkeys(word for each in known for word in each.unknown))
    unfamiliar = next((_why_unfamiliar(each.doubtful) for each in known if not each.is_enough), None)
    return Instruction(text, tuple(read[reader] for reader in readers), unknown, unfamiliar)


def _why_unfamiliar(words: list[str]) -> str:
    if not words:
        return "The instruction has no words."
    distinct = [repr(word[:_NAMED_LETTERS]) for word in dict.fromkeys(words)]
    more = f" and {len(distinct) - _NAMED_WORDS} more" if len(distinct) > _NAMED_WORDS else ""
    return (
        "The members know too few of the instruction's words to follow it. They do not know "
        f"{', '.join(distinct[:_NAMED_WORDS])}{more}. Use the language that they were trained on."
    )
