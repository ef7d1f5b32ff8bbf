"""From an instruction and a pose to the errands that it may mean, and whether to set out on the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

import numpy as np

from vlnse.base.arrays import Doubles
from vlnse.base.errors import some_of
from vlnse.understanding.answers import Errand, Kind, Spot, Understanding
from vlnse.understanding.grammar import Clause, clauses_of
from vlnse.understanding.layout import Stop, Ways
from vlnse.understanding.places import Places, Reading, Thresholds
from vlnse.understanding.routes import Directions, likeliest_ends, measured, signs_of_ends
from vlnse.understanding.spelling import words_of
from vlnse.understanding.wishes import Wishes, wishes_of
from vlnse_client.robot.words import asks_to_stop

MAX_WORDS, MAX_PHRASES = 200, 24  # each phrase costs a run of a model
_TOO_MUCH = "That is more than it can take in at once. Give it in shorter parts."
_NO_ERRAND, _ERRAND = -0.25, 0.05  # between these scores of `are_errands`, it asks
_LIKELY = 0.4  # the chance from which a clause with no place in it may still mean one
_PASSING = 3.0  # metres from a named place within which a way passes it
_PLAIN = 2.0  # log-odds by which a last landmark must tell some waypoints from others

# The members' chance (V,) that an instruction ends at each waypoint, from a waypoint and a yaw.
Support: TypeAlias = Callable[[str, int, float], Doubles]


@dataclass(frozen=True)
class Interpreter:
    places: Places
    thresholds: Thresholds
    support: Support | None = None

    def understand(self, text: str, start: Spot) -> Understanding:
        if asks_to_stop(text):
            return Understanding("stop", True, [], "It was asked to stop.")
        if len(words := words_of(text)) > MAX_WORDS:
            return _nothing(_TOO_MUCH)
        mentions = self.places.speller.mentions(words)
        clauses = clauses_of(words, mentions)
        if len(clauses) > 2 * MAX_PHRASES or sum(len(each.phrases) for each in clauses) > MAX_PHRASES:
            return _nothing(_TOO_MUCH)
        wishes = wishes_of(clauses)
        if not wishes.wanted:
            return _nothing(
                "It was told where not to go, and not where to go." if clauses else "That has no words."
            )
        named = {place for each in mentions for place in range(each.start, each.end)}
        others = [word for place, word in enumerate(words) if place not in named and word != ","]
        strange = [each for each in others if not self.places.speller.is_word(each)]
        if len(strange) >= max(2, 0.4 * len(others)):
            wishes.doubts.append(f"It does not know {some_of(strange, 3)}, and reads only English.")
        return self._read(text, start, wishes)

    def _read(self, text: str, start: Spot, wishes: Wishes) -> Understanding:
        places, wanted, doubts = self.places, wishes.wanted, wishes.doubts
        ways = places.layout.ways(places.layout.nearest(*start[:2]))
        if not any(each.is_command for each in wanted):
            score = max(places.meanings.are_errands([_form(wanted), *(each.form for each in wanted)]))
            if score < _NO_ERRAND:
                return _nothing("That does not ask it to go anywhere.")
            doubts += ["It is not sure that it was asked to go anywhere."] * (score < _ERRAND)

        placed = [each for each in wanted if each.goal or each.use]
        # "The hall is shut, so go to the lab" has one goal. "Come here, I am in the hall" has only a remark.
        goals = list(filter(self._is_asked, placed)) if placed[1:] else []
        placed = goals or placed
        if placed[1:] and (not goals or any("or" in each.link.split() for each in placed[1:])):
            doubts.append("It heard of several places, and cannot tell which is its goal.")
            return self._answer(start, wishes, [self._either(placed, ways)])
        if any(each.gives_directions for each in wanted):
            return self._directed(text, start, wishes, placed, ways)
        if placed:
            return self._answer(start, wishes, self._stops(wanted, placed, ways))
        if wishes.refused or any(each.phrases for each in wanted):  # "Get out of the bedroom."
            doubts.append("It was not told where to end up.")
        return self._answer(start, wishes, [places.for_use(", ".join(each.text for each in wanted), ways)])

    def _directed(
        self, text: str, start: Spot, wishes: Wishes, placed: Sequence[Clause], ways: Ways
    ) -> Understanding:
        places, wanted = self.places, wishes.wanted
        if not any(each.phrases for each in wanted):
            return self._measured(start, wishes)
        end = wanted.index(placed[-1]) + 1 if placed else 0
        goes_on = any(each.gives_directions for each in wanted[end:])
        if goes_on or not (placed[-1].goal and places.is_name(placed[-1].goal[0])):
            return self._answer(start, wishes, [self._route(text, start, wanted, goes_on)])
        # Its name says where the route ends. Other names are stops, unless the way passes them anyhow.
        [goal] = places.readings(placed[-1].goal, ways)
        way, stops = ways.to(goal.stop.waypoint), []
        for phrase in (
            each for clause in wanted[:end] for each in clause.phrases if each not in placed[-1].goal
        ):
            if phrase.relation in ("to", "past") and places.is_name(phrase):
                [named] = places.readings([phrase], ways)
                gaps = places.layout.gaps(*places.layout.positions[named.stop.waypoint])
                stops += [[named]] * (phrase.relation == "to" or bool(gaps[way].min() > _PASSING))
        return self._answer(start, wishes, [*stops, [goal]])

    def _stops(self, wanted: Sequence[Clause], placed: Sequence[Clause], ways: Ways) -> list[list[Reading]]:
        """In "Go to the lab, then recharge", the second names no place, and is a stop all the same."""
        stops = []
        for number, clause in enumerate(wanted):
            is_step = any("then" in each.link.split() for each in wanted[number : number + 2])
            if clause in placed:
                stops.append(self._readings(clause, ways))
            elif is_step and not (clause.phrases or _adds_nothing(clause)):
                readings = self.places.for_use(clause.text, ways)
                is_meant = readings and readings[0].chance >= _LIKELY
                if is_meant or clause.text.split()[0] in ("go", "come", "return"):
                    stops.append(readings)
        return stops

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

    def _measured(self, start: Spot, wishes: Wishes) -> Understanding:
        for number, clause in enumerate(wishes.wanted):
            is_turn = clause.turn is not None and not clause.goes_straight
            leads_in = clause.goes_straight and any(each.metres for each in wishes.wanted[number:])
            if not (clause.metres or is_turn or leads_in or _adds_nothing(clause)):
                return _nothing(f"It cannot measure {clause.text!r}. Give each distance in metres or feet.")
        if isinstance(stops := measured(self.places.layout, start, wishes.wanted), str):
            return _nothing(stops)
        why = f"Its turns and distances end at {stops[-1].label}."
        answer = self._answer(start, wishes, [[Reading("route", each, 1.0, "")] for each in stops])
        return answer._replace(kind="route", why=f"{why} {answer.why}".strip()) if answer.errands else answer

    def _directions(self, text: str, start: Spot, clauses: Sequence[Clause]) -> Directions:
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

    def _route(self, text: str, start: Spot, clauses: Sequence[Clause], goes_on: bool) -> list[Reading]:
        """`goes_on` says that it does not end at its last landmark."""
        layout, directions = self.places.layout, self._directions(text, start, clauses)
        # Turns alone can single out one end and still be wrong, where nothing shows that it is the right one.
        doubt = goes_on or bool(directions.last_landmark.min() > -_PLAIN)
        return [
            Reading("route", stop, chance, f"The route's turns and landmarks best fit {stop.label}.", doubt)
            for end, chance in likeliest_ends(layout, *signs_of_ends(layout, start, directions))
            for stop in [Stop(end, layout.describe(end))]
        ]

    def _answer(self, start: Spot, wishes: Wishes, stops: Sequence[Sequence[Reading]]) -> Understanding:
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

    def _avoided(self, start: Spot, wishes: Wishes) -> list[int]:
        layout, avoided = self.places.layout, list[int]()
        for phrase in (each for clause in wishes.refused if clause.keeps_out for each in clause.phrases):
            if phrase.name:
                avoided += layout.places[phrase.name]
            else:  # it cannot tell how far a carpet or a wet floor reaches
                wishes.doubts.append(f"It cannot promise to keep away from the {phrase.text}.")
        return avoided


def _adds_nothing(clause: Clause) -> bool:
    """Whether it has only what a call to stop may have, such as "wait there" or "please"."""
    return asks_to_stop(f"{clause.text} stop")


def _form(clauses: Sequence[Clause]) -> str:
    return " ".join(f"{each.link} {each.form}".strip() for each in clauses).replace(" ,", ",")


def _nothing(why: str) -> Understanding:
    return Understanding("nothing", False, [], why)
