"""From an instruction and a pose to the errands that it may mean, and whether to set out on the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Doubles
from vlnse.base.errors import some_of
from vlnse.understanding.answers import Errand, Kind, Spot, Understanding
from vlnse.understanding.grammar import Clause, clauses_of
from vlnse.understanding.layout import Stop, Ways
from vlnse.understanding.places import Places, Reading, Thresholds
from vlnse.understanding.routes import Directions, likeliest_ends, measured, signs_of_ends
from vlnse.understanding.spelling import words_of
from vlnse_client.robot.words import asks_to_stop

MAX_CLAUSES, MAX_PHRASES = 40, 24  # each costs a run of a model
_NO_ERRAND, _ERRAND = -0.25, 0.05  # between these scores of `are_errands`, it asks
_CONDITIONS = ("if", "unless", "when", "once", "while")

# The members' chance (V,) that an instruction ends at each waypoint, from a waypoint and a yaw.
Support: TypeAlias = Callable[[str, int, float], Doubles]


class _Wishes(NamedTuple):
    wanted: list[Clause]  # in the order in which they are to be done
    refused: list[Clause]
    doubts: list[str]


@dataclass(frozen=True)
class Interpreter:
    places: Places
    is_word: Callable[[str], bool]
    thresholds: Thresholds
    support: Support | None = None

    def understand(self, text: str, start: Spot) -> Understanding:
        if asks_to_stop(text):
            return Understanding("stop", True, [], "It was asked to stop.")
        words = words_of(text)
        mentions = self.places.speller.mentions(words)
        clauses = clauses_of(words, mentions)
        if len(clauses) > MAX_CLAUSES or sum(len(each.phrases) for each in clauses) > MAX_PHRASES:
            return _nothing("That is more than it can take in at once. Give it in shorter parts.")
        wishes = _wishes(clauses)
        if not wishes.wanted:
            return _nothing(
                "It was told where not to go, and not where to go." if clauses else "That has no words."
            )
        named = {place for each in mentions for place in range(each.start, each.end)}
        others = [word for place, word in enumerate(words) if place not in named and word != ","]
        if len(strange := [each for each in others if not self.is_word(each)]) >= max(2, 0.4 * len(others)):
            wishes.doubts.append(f"It does not know {some_of(strange, 3)}, and reads only English.")
        return self._read(text, start, wishes)

    def _read(self, text: str, start: Spot, wishes: _Wishes) -> Understanding:
        places, wanted, doubts = self.places, wishes.wanted, wishes.doubts
        ways = places.layout.ways(places.layout.nearest(*start[:2]))
        directed = [each for each in wanted if each.turn is not None or each.metres]
        if not (directed or any(each.is_command for each in wanted)):
            if (
                score := max(places.meanings.are_errands([_form(wanted), *(each.form for each in wanted)]))
            ) < _NO_ERRAND:
                return _nothing("That does not ask it to go anywhere.")
            if score < _ERRAND:
                doubts.append("It is not sure that it was asked to go anywhere.")

        placed = [each for each in wanted if each.goal or each.use]
        # "The hall is shut, so go to the lab" has one goal. "Come here, I am in the hall" has only a remark.
        if placed[1:] and (goals := list(filter(self._is_asked, placed))):
            placed = goals
        elif placed[1:]:
            doubts.append("It heard of several places, and none was plainly its goal.")
            return self._answer(start, wishes, [self._either(placed, ways)])

        is_route = any(each.gives_directions for each in wanted)
        after_goal = wanted[wanted.index(placed[-1]) + 1 :] if placed else wanted
        if directed and not any(each.phrases for each in wanted):
            return self._measured(start, wishes)
        if is_route and not any(each.gives_directions for each in after_goal):
            is_route = not self._is_named(placed[-1])
            # What it passes is left to the planner, but a named place that it was sent to is a stop.
            placed = [
                each for each in placed[:-1] if self._is_named(each) and each.goal[0].relation != "at"
            ] + placed[-1:]
        if is_route:
            return self._answer(start, wishes, [self._route(text, start, wanted)])
        if not placed:
            return self._answer(
                start, wishes, [places.for_use(", ".join(each.text for each in wanted), ways)]
            )
        if any("or" in each.link.split() for each in placed[1:]):
            doubts.append("It was given a choice.")
            return self._answer(start, wishes, [self._either(placed, ways)])
        return self._answer(start, wishes, [self._readings(each, ways) for each in placed])

    def _is_named(self, clause: Clause) -> bool:
        return bool(clause.goal) and self.places.is_name(clause.goal[0])

    def _is_asked(self, clause: Clause) -> bool:
        if clause.is_command or clause.gives_directions:
            return True
        return self.places.meanings.are_errands([clause.form])[0] > _ERRAND

    def _readings(self, clause: Clause, ways: Ways) -> list[Reading]:
        if clause.use and not any(each.name for each in clause.goal):
            return self.places.for_use(clause.use, ways)
        return self.places.readings(clause.goal, ways)

    def _either(self, clauses: Sequence[Clause], ways: Ways) -> list[Reading]:
        firsts = [reading for each in clauses for reading in self._readings(each, ways)[:1]]
        return [each._replace(chance=each.chance / len(firsts)) for each in firsts[:3]]

    def _measured(self, start: Spot, wishes: _Wishes) -> Understanding:
        moves = [each for each in wishes.wanted if each.goes_straight or each.is_command]
        if not any(each.metres for each in wishes.wanted) and any(each.goes_straight for each in moves):
            return _nothing("It was not told how far to go.")
        if isinstance(stops := measured(self.places.layout, start, wishes.wanted), str):
            return _nothing(stops)
        why = f"Its turns and distances end at {stops[-1].label}."
        answer = self._answer(start, wishes, [[Reading("route", each, 1.0, "")] for each in stops])
        return answer._replace(kind="route", why=f"{why} {answer.why}".strip()) if answer.errands else answer

    def directions(self, text: str, start: Spot, clauses: Sequence[Clause]) -> Directions:
        layout, landmark = self.places.layout, self.places.landmark
        first, last = clauses[0], next((each for each in reversed(clauses) if each.phrases), clauses[-1])
        events: list[float | Doubles] = []
        for clause in clauses:
            if clause.turn is not None and clause is not first:
                events.append(clause.turn)
            passed = [each for each in clause.phrases if each.relation != "from"]
            events += [landmark(each) for each in passed if clause is not last or each not in last.goal]
        ends = [landmark(each) for each in last.goal]
        return Directions(
            0.0 if first.goes_straight and first.turn is None else first.turn,
            events,
            sum(ends, np.zeros(len(layout.ids))) / max(len(ends), 1) ** 0.5,
            self.support(text, layout.nearest(*start[:2]), start.yaw) if self.support else None,
        )

    def _route(self, text: str, start: Spot, clauses: Sequence[Clause]) -> list[Reading]:
        layout, directions = self.places.layout, self.directions(text, start, clauses)
        # Turns alone can single out one end and still be wrong, where nothing shows that it is the right one.
        doubt = not directions.last_landmark.any()
        return [
            Reading("route", stop, chance, f"The route's turns and landmarks best fit {stop.label}.", doubt)
            for end, chance in likeliest_ends(layout, *signs_of_ends(layout, start, directions))
            for stop in [Stop(end, layout.describe(end))]
        ]

    def _answer(self, start: Spot, wishes: _Wishes, stops: Sequence[Sequence[Reading]]) -> Understanding:
        """`stops` has the readings of each. The errands differ in the stop that is least sure."""
        layout, doubts = self.places.layout, wishes.doubts
        if not all(stops):
            known = f" The places are {some_of(sorted(layout.places), 12)}." * bool(layout.places)
            return _nothing(f"It knows no such place{' or thing' * bool(self.places.sights)}.{known}")
        best, avoided = [each[0] for each in stops], self._avoided(start, wishes)
        weakest = min(
            range(len(best)), key=lambda each: (best[each].is_sure(self.thresholds), best[each].chance)
        )
        if not (is_sure := best[weakest].is_sure(self.thresholds)):
            chance = f"It is only {best[weakest].chance:.0%} sure."
            doubts.append("It is not sure of that." if best[weakest].doubt else chance)
        errands = []
        for number, reading in enumerate(stops[weakest]):
            chosen = [*best[:weakest], reading, *best[weakest + 1 :]]
            if goals := layout.goals(start, [each.stop for each in chosen], avoided):
                label, seen = ", then ".join(each.stop.label for each in chosen), self.places.sights
                shown = next(each for each in reversed(goals) if each.label == reading.stop.label)
                photo = seen.photo(*shown[:3]) if seen else b""
                errands.append(Errand(label, goals, prod(each.chance for each in chosen), photo))
            elif not number:
                return _nothing(
                    f"No way leads to {reading.stop.label} that keeps out of where it must not go."
                )
        kind: Kind = "stops" if best[1:] else best[0].kind
        why = " ".join(filter(None, [*(each.why for each in best), *doubts]))
        return Understanding(kind, is_sure and not doubts, errands, why)

    def _avoided(self, start: Spot, wishes: _Wishes) -> list[int]:
        layout, avoided = self.places.layout, list[int]()
        for phrase in (each for clause in wishes.refused if clause.keeps_out for each in clause.phrases):
            if phrase.name:
                avoided += layout.places[phrase.name]
            else:  # it cannot tell how far a carpet or a wet floor reaches
                wishes.doubts.append(f"It cannot promise to keep away from the {phrase.text}.")
        return avoided


def _wishes(clauses: Sequence[Clause]) -> _Wishes:
    wishes = _Wishes([], [], [])
    wanted, put_off = wishes.wanted, list[Clause]()
    for number, clause in enumerate(clauses):
        links = clause.link.split()
        if clause.takes_back or (clause.corrects and any(each.goal for each in clauses[number:])):
            wanted.clear()
        if clause.is_later:
            wishes.doubts.append("It cannot wait for a time, and would go now.")
        if clause.negated or clause.takes_back:
            wishes.refused.append(clause)
        elif any(each in _CONDITIONS for each in links) and not clause.is_command and clauses[1:]:
            if clause.phrases or "unless" in links:
                wishes.doubts.append(f"It cannot tell whether {clause.text}.")
        elif "before" in links and not wanted:  # "Before you go to the lab, ..."
            put_off.append(clause)
        elif wanted and clause.goal and _comes_first(clause):
            goal = max((place for place, each in enumerate(wanted) if each.goal), default=0)
            wanted.insert(goal, replace(clause, form="go to the place") if "via" in links else clause)
        else:
            wanted.append(clause)
    wanted += put_off
    return wishes


def _comes_first(clause: Clause) -> bool:
    """Whether it is to be done before the clause that it follows."""
    link, words = clause.link.removesuffix("after that").split(), clause.text.split()
    on_the_way = clause.text.endswith(("on the way", "on your way", "first"))
    return on_the_way or words[0] == "first" or link[-1:] in (["via"], ["after"]) or "way" in link


def _form(clauses: Sequence[Clause]) -> str:
    return " ".join(f"{each.link} {each.form}".strip() for each in clauses).replace(" ,", ",")


def _nothing(why: str) -> Understanding:
    return Understanding("nothing", False, [], why)
