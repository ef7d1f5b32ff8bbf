"""What the robot makes of an instruction with no server: a call to stop, or an errand to one place."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from vlnse_client.robot.site import Site

_STOP = re.compile(
    r"\b(s+t+o+p+|halt|wait|stay|freeze|pause|cancel|abort|brake|whoa|enough|quit|hold|remain|never ?mind"
    r"|hang on|forget (it|that)|(stand|keep|be) still|(dont|do not) (move|go|drive|continue))\b"
)
# Words that may stand beside those without naming a place to go to.
_PADDING = re.compile(
    r"\b(please|pls|thanks|thank|robot|hey|hi|oh|ok|okay|no|sorry|careful|watch out|look out|emergency|just"
    r"|now|right|away|immediately|at once|for|a|one|the|this|that|thats|it|its|all|everything|on|up|and|to|me"
    r"|i|you|youre|your|can|could|would|will|should|must|need|want|said|are|is|what|where|anywhere|here|there"
    r"|put|still|in place|position|moment|second|sec|minute|bit|while|any|further|more|moving|driving|going"
    r"|doing|goal|job|task|errand|mission|navigation|navigating|survey|instruction|command|order|last|current)\b"
)
_ERRAND = re.compile(
    r"(please )?((go|drive|head|walk|move|come|return|navigate|(take|bring|lead) (me|us))( back)? to|find)"
    r" (the |a |my |our |your )?(?P<place>\w+( \w+){0,2}?)( and (stop|wait)( there)?)?( please)?"
)


def plain(text: str) -> str:
    """In lower case, without apostrophes, and with one space for any other punctuation."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join("".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text).split())


def asks_to_stop(instruction: str) -> bool:
    """True of "Wait here." and "Stop, there's a step!", but not of "Wait by the sofa." or "Go on. Stop."."""
    for clause in map(plain, re.split(r"[.,;:!?\n]", instruction)):
        if _PADDING.sub("", _STOP.sub("", clause)).strip():
            return False
        if _STOP.search(clause):
            return True
    return False


class BareErrand(NamedTuple):
    place: str
    waypoints: list[str]  # that have that name


def bare_errand(instruction: str, site: Site) -> BareErrand | None:
    """For an instruction that only names its goal, such as "Go to the kitchen.", in a site that has names."""
    if not (site.names and (errand := _ERRAND.fullmatch(text := plain(instruction)))):
        return None
    waypoints = [
        id
        for id in site.names
        if any(f" {plain(name).removeprefix('the ')} " in f" {text} " for name in site.names_of(id))
    ]
    return BareErrand(errand["place"], waypoints)
