"""An English instruction's clauses, and what each says of places and moves.

Only words of grammar and of direction are listed here. What a noun means is left to the models.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vlnse.understanding.spelling import DETERMINERS, Mention

Relation = Literal["to", "at", "towards", "past", "from", "bare"]

_RELATIONS: dict[Relation, str] = {
    "from": "from|start(?:ing)? (?:at|in|by)|out of|leave|leaving|exit|exiting|off",
    "past": "past|pass|passing|out|through|across|cross|crossing|along|follow|"
    "around|round|over|down|up|with|avoid",
    "towards": "towards?",
    "at": "next to|close to|in front of|short of|(?:left|right) of|at|in|inside|on|by|near|beside|behind|"
    "between|under|beneath|below|opposite|outside|facing|before",
    "to": "to|into|onto|goto|(?:head|make|look|search) for|find|locate|visit|enter|reach|approach|"
    "show (?:me|us)|wheres|where (?:is|are)",
}
_NAME = r"@\d+"
_DETERMINER = f"(?:{'|'.join(DETERMINERS)})"
# "On your left" and "in a minute" name no place.
_NO_PLACE = r"(?:left|right|way|moment|minute|second(?! \w)|sec|bit|while|hurry|spot|day|double|stop|halt)\b"
_OPENING = f"(?:{_DETERMINER} (?!{_NO_PLACE})|(?={_NAME}))"
_PHRASE = re.compile(
    rf"\b(?:{'|'.join(f'(?P<{name}_>{words})' for name, words in _RELATIONS.items())}) (?={_OPENING})"
)
_PHRASE_END = re.compile(
    r"(?<!\bthe) (?:for|to|on|at|in|as|that|which|where|is|are|you|please|pls|thanks|now|right|again|first|"
    r"next|too|instead|just|turn|go|asap|quick|quickly|immediately|behind|will|would|can|could)\b.*"
)
_LINK = re.compile(
    r"(,|\b(?:and then|after that|afterwards|then|and|but|so|because|since|or|nor|if|unless|when|once|until|"
    r"while|after|via|by way of|instead of|rather than|without|except|avoiding|no wait|wait no|i mean|"
    rf"actually)\b|(?<=. )no(?= (?:go )?(?:to|the) )|\bbefore\b(?! {_DETERMINER} (?!{_NAME}))|"
    r"(?:(?<=res )|(?<=ers )|(?<=feet )|(?<=[\d ]m ))(?=turn )|"
    rf"(?<!do )\bnot(?= (?:to |in )?(?:{_DETERMINER} |@)))"
)
_KEEP_OUT = re.compile(
    r"\b(?:avoid|avoiding|without|(?:stay|keep|steer)(?:ing)? (?:out|away|off|clear)|off limits|forbidden)\b"
)
_NEGATION = re.compile(
    r"\b(?:not|never|no|nor|cannot|(?:do|does|did|ca|wo|must|should|need|is|are)nt|except|skip|forget|ignore|"
    r"cancel|instead of|rather than|(?:stop|quit) \w+ing|(?:anywhere|anything|everywhere) but)\b"
)
_NO_NEGATION = re.compile(
    r"\b(?:(?:dont|do not) forget|why (?:dont|not)|(?:cant|wont) you|no wait|wait no)\b"
)
_TAKING_BACK = re.compile(
    r"(?:(?:oh|no|wait|actually|dont|do not|never ?mind|(?:scratch|cancel|forget) (?:that|it)) ?)+"
)
_CORRECTION = re.compile(r"^(?:sorry|oops)$|\b(?:no wait|wait no|i mean|actually|make that|instead(?! of))\b")
_LATER = re.compile(
    r"\b(?:tomorrow|tonight|later|oclock|noon|midnight|\d+ ?[ap]m|at \d+|(?:in|after) (?:\d+|an?) "
    r"(?:minutes?|hours?))\b"
)
_USE = re.compile(r"\b(?:(?:somewhere|someplace|where)(?! (?:is|are) )|(?:an?|some) (?:place|room|spot))\b.+")
_FRAGMENT = re.compile(r"(?:(?:first|to|into|in|through) )?the place(?: (?:please|first|next|instead|too))?")
_COMMAND = re.compile(
    r"(?:(?:please|now|first|just|finally|(?:can|could|would|will) you) )*"
    r"(?:go|goto|come|drive|head|walk|move|return|navigate|proceed|continue|visit|enter|find|stop|wait|stay|park|"
    r"end|finish|"
    r"(?:take|bring|lead|guide|show|escort|carry|deliver) .*\b(?:to|where|somewhere))\b"
)
_REMARK = re.compile(r"\b(?:is|are|was|were|has|have|did|how|what|why)\b")
_TURN = re.compile(
    r"(?P<back>\b(?:turn (?:a?round|back)|u ?turn|about (?:face|turn))\b)|"
    r"(?:^|\b(?:turn|turning|bear|veer|go|head|take a|make a|hang a|then|rotate|spin) (?:to (?:the|your) )?"
    r"(?:\d+ degrees (?:to (?:the|your) )?)?)"
    r"(?:(?P<size>slight|sharp|hard)(?:ly)? )?(?P<side>left|right)\b"
    r"(?! (?:of|side|now|away|next|here|there|across|up to))"
)
_DEGREES = re.compile(r"\b(\d{1,3}) degrees\b")
_UNITS = {
    "m": 1,
    "met": 1,
    "cm": 0.01,
    "cen": 0.01,
    "ft": 0.3048,
    "fee": 0.3048,
    "foo": 0.3048,
    "yar": 0.9144,
}
_DISTANCE = re.compile(
    r"(?<![\w@.])(\d{0,6}\.?\d{1,6}|half an?|an?) ?((?:centi)?met(?:er|re)s?|c?m|ft|feet|foot|yards?)\b"
)
_SIDEWAYS = re.compile(r"\b(?:to (?:the|your) )?(left|right)$|\b(back|backwards?|reverse)\b")
_ASIDE = re.compile(r"\b(?:your (?:left|right)|behind you)\b")
_ONWARDS = re.compile(r"\b(?:straight|forwards?|ahead)\b")


class Phrase(NamedTuple):
    """A noun phrase, such as "the table with the blue chairs"."""

    relation: Relation
    text: str  # without its article
    name: str | None = None  # a name of the site that is in it
    before: str = ""  # its words before and after that name
    after: str = ""


@dataclass(frozen=True)
class Clause:
    link: str  # the words that join it to the one before
    text: str
    form: str  # with "the place" for each phrase, which leaves what is asked and takes out where
    phrases: tuple[Phrase, ...]
    use: str | None  # such as "somewhere I can sit"
    is_command: bool  # whether its words leave no doubt that the robot is being sent somewhere
    negated: bool
    keeps_out: bool
    takes_back: bool  # all that was said before it
    corrects: bool  # the same, if another goal follows
    is_later: bool  # it names a time
    turn: float | None  # radians anticlockwise
    metres: float | None
    sideways: float  # radians from the robot's front to the way that it should move
    goes_straight: bool

    @property
    def goal(self) -> tuple[Phrase, ...]:
        """The phrase that says where to end up, and then those that say where that is."""
        relations = [each.relation for each in self.phrases]
        for relation in ("to", "at", "bare"):
            if relation in relations:
                first = relations.index(relation)
                if relation == "to":
                    first = len(relations) - 1 - relations[::-1].index("to")
                return self.phrases[first], *(
                    each for each in self.phrases[first + 1 :] if each.relation == "at"
                )
        return ()

    @property
    def is_fragment(self) -> bool:
        """True of "the gym" and "to the gym", which have no verb."""
        return bool(_FRAGMENT.fullmatch(self.form))

    @property
    def gives_directions(self) -> bool:
        passes = any(each.relation in ("past", "towards") for each in self.phrases)
        return passes or self.goes_straight or self.turn is not None or self.metres is not None


def clauses_of(words: Sequence[str], mentions: Sequence[Mention]) -> list[Clause]:
    tokens = list(words)
    for number, mention in reversed(list(enumerate(mentions))):  # so that no name is read as grammar
        tokens[mention.start : mention.end] = [f"@{number}"]
    text = re.sub(r"\b(between (?:(?!and\b)[^ ,]+ )+)and\b", r"\1near", " ".join(tokens))
    clauses: list[Clause] = []
    link = ""
    for number, piece in enumerate(_LINK.split(f"{text} ,")):
        if number % 2:
            link = f"{link} {piece}".strip()
        elif piece.strip():
            clauses.append(_clause(link, piece.strip(), [each.name for each in mentions]))
            link = ""
    if _TAKING_BACK.fullmatch(link := link.replace(",", "").strip()):  # "... no wait."
        clauses.append(_clause("", link, []))
    return _with_negation_carried(clauses)


def _clause(link: str, text: str, names: Sequence[str]) -> Clause:
    joint = link.replace(",", "").strip()
    whole = f"{joint} {text}".strip()
    phrases, form = _phrases(text, names)
    said = _NO_NEGATION.sub("", whole)
    if joint == "no":  # "the gym, no the kitchen"
        said, whole = text, f"i mean {text}"
    negated = bool(_NEGATION.search(said) or _KEEP_OUT.search(said))
    distance, sideways, use = _DISTANCE.search(text), _SIDEWAYS.search(text), _USE.search(text)
    if len(_DISTANCE.findall(text)) > 1:
        distance = None
    count = distance and {"a": "1", "an": "1", "half a": ".5", "half an": ".5"}.get(distance[1], distance[1])
    turn = _turn(text)
    return Clause(
        link,
        _spelt_out(text, names),
        form,
        phrases,
        use=_spelt_out(use[0], names) if use else None,
        is_command=bool(_FRAGMENT.fullmatch(form) or _COMMAND.match(form))
        or (bool(turn or distance) and not _REMARK.search(text)),
        negated=negated,
        keeps_out=bool(_KEEP_OUT.search(said)) or (negated and any(p.relation == "past" for p in phrases)),
        takes_back=bool(_TAKING_BACK.fullmatch(whole)) and whole not in ("wait", "oh", "actually"),
        corrects=bool(_CORRECTION.search(whole)),
        is_later=bool(_LATER.search(whole)),
        turn=turn,
        metres=float(count) * _UNITS[distance[2][:3]] if distance and count else None,
        sideways=0.0
        if not sideways or turn is not None
        else {"left": math.pi / 2, "right": -math.pi / 2}.get(sideways[1], math.pi),
        goes_straight=bool(_ONWARDS.search(text)),
    )


def _turn(text: str) -> float | None:
    degrees = _DEGREES.search(text)
    if not (turn := _TURN.search(text)):
        return math.pi if degrees and degrees[1] == "180" else None
    if turn["back"]:
        return math.pi
    if turn[0] == text == "right":  # "Right, off you go."
        return None
    is_slight = turn["size"] == "slight" or turn[0].startswith(("bear", "veer"))
    size = float(degrees[1]) if degrees else 45 if is_slight else 135 if turn["size"] else 90
    return math.radians(size if turn["side"] == "left" else -size)


def _phrases(text: str, names: Sequence[str]) -> tuple[tuple[Phrase, ...], str]:
    """And the clause's form."""
    openings: list[tuple[int, int, Relation]] = []  # where its preposition starts and ends
    for match in _PHRASE.finditer(text):
        relation = next(each for each in _RELATIONS if match[f"{each}_"])
        if match[0] != "with " or _ASIDE.search(text, match.end()):
            openings.append((match.start(), match.end(), relation))
    head = text[: openings[0][0]] if openings else text
    if lone := re.search(rf"^the (?!{_NO_PLACE}|.*\b(?:is|are)\b)|(?:\b{_DETERMINER} )?{_NAME}", head):
        openings.insert(0, (lone.start(), lone.start(), "past" if _ASIDE.search(text) else "bare"))
    phrases, form, done = [], "", 0
    for (_, start, relation), end in zip(
        openings, [*(each[0] for each in openings[1:]), len(text)], strict=False
    ):
        noun = _PHRASE_END.sub("", text[start:end]).strip()
        form, done = f"{form}{text[done:start]}the place", start + len(noun)
        noun = re.sub(f"^{_DETERMINER} ", "", noun)
        phrase = Phrase(relation, _spelt_out(noun, names))
        if name := re.search(_NAME, noun):
            before, after = (_spelt_out(each, names) for each in (noun[: name.start()], noun[name.end() :]))
            before = before or "outside" * text[:start].endswith("outside ")
            phrase = phrase._replace(name=names[int(name[0][1:])], before=before, after=after)
        phrases.append(phrase)
    return tuple(phrases), _spelt_out(form + text[done:], names)


def _spelt_out(text: str, names: Sequence[str]) -> str:
    return re.sub(_NAME, lambda name: names[int(name[0][1:])].lower(), text).strip()


def _with_negation_carried(clauses: list[Clause]) -> list[Clause]:
    """Along a list: "Avoid the gym, the hall and the lab". But not in "Not the gym, the hall"."""
    for number in range(1, len(clauses)):
        before, clause = clauses[number - 1 : number + 1]
        if before.negated and before.phrases and clause.is_fragment and not clause.corrects:
            listed = [each for each in clauses[number:] if each.is_fragment]
            if any(re.search(r"\b(?:and|or|nor)\b", each.link) for each in listed):
                clauses[number] = replace(clause, negated=True, keeps_out=before.keeps_out)
        elif clause.link == "but" and re.search(r"\b(?:anywhere|everywhere)$", before.text):
            clauses[number] = replace(clause, negated=True)
    return clauses
