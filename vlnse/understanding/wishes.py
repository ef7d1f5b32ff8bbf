"""Which of an instruction's clauses are to be done, and in which order, after refusals and corrections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vlnse.understanding.grammar import Clause

_CONDITIONS = {"if", "unless", "when", "once", "while"}


class Wishes(NamedTuple):
    wanted: list[Clause]  # in the order in which they are to be done
    refused: list[Clause]
    doubts: list[str]  # reasons to ask before moving


def wishes_of(clauses: Sequence[Clause]) -> Wishes:
    wishes = Wishes([], [], [])
    wanted, put_off = wishes.wanted, list[Clause]()
    for number, clause in enumerate(clauses):
        links = set(clause.link.split())
        if clause.takes_back or (clause.corrects and any(each.goal for each in clauses[number:])):
            wanted.clear()
        if clause.is_later:
            wishes.doubts.append("It cannot wait for a time, and would go now.")
        # "If you have a minute" is only polite.
        if links & _CONDITIONS and ("unless" in links or not clause.text.startswith("you")):
            wishes.doubts.append("It cannot check a condition.")
        if clause.negated or clause.takes_back:
            wishes.refused.append(clause)
        elif "before" in links and not wanted:  # "Before you go to the lab, ..."
            put_off.append(replace(clause, is_command=bool(clause.goal)))
        elif links & {"after", "via", "way"} and clause.goal:
            wanted.insert(_place_of(clause, wanted), replace(clause, is_command=True))
        else:
            wanted.insert(_place_of(clause, wanted), clause)
    wanted += put_off
    return wishes


def _place_of(clause: Clause, earlier: Sequence[Clause]) -> int:
    """Among the clauses before it. "After", "via" and "first" put it before the last of them."""
    joint = clause.link.split()[-1:]
    if clause.metres and joint == ["after"] and earlier and earlier[-1].turn and not earlier[-1].metres:
        return len(earlier) - 1  # "Turn left after 4 metres."
    comes_first = (
        joint in (["via"], ["after"])
        or "by way of" in clause.link
        or clause.text.startswith("first ")
        or clause.text.endswith((" way", " first"))
    )
    if clause.goal and comes_first:
        return max((place for place, each in enumerate(earlier) if each.goal), default=len(earlier))
    return len(earlier)
