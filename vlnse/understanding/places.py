"""Which waypoints a noun phrase may mean: by a name, by what it means, or by what the survey saw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.files import Record
from vlnse.ensemble.confidence import logistic
from vlnse.understanding.answers import Kind
from vlnse.understanding.grammar import Phrase
from vlnse.understanding.layout import Layout, Stop, Ways
from vlnse.understanding.meanings import Embed, Meaning, Meanings, listed
from vlnse.understanding.sights import Sighting, Sights
from vlnse.understanding.spelling import Speller, bare, words_of

_ANY_PLACE = {"room", "area", "space", "place", "zone"}  # heads that say nothing of what a place is
_EVERYWHERE = {"wall", "floor", "ceiling", "empty room"}
_SLOPE, _EVEN = 1.2, -4.3  # a thing's log-odds of being there, from its score: even at this one
_ROOM = 2.5  # metres from a name's waypoint that count as in that place
_LEAST_SHOWN = -5.0  # log-odds below a landmark's best, from which it is simply not in sight
_APART = 2.5  # metres between two places that are offered
_GUESS = 0.5  # the chance of a name that only sounds right
_WORTH_OFFERING = 0.05


class Thresholds(Record):
    """The least chance at which the robot sets out without asking, for each kind of reading."""

    use: float = Field(default=0.7, ge=0, le=1)
    thing: float = Field(default=0.7, ge=0, le=1)
    route: float = Field(default=0.9, ge=0, le=1)


class Reading(NamedTuple):
    kind: Kind
    stop: Stop
    chance: float
    why: str
    doubt: bool = False  # whether it must be confirmed, whatever its chance

    def is_sure(self, thresholds: Thresholds) -> bool:
        return not self.doubt and self.chance >= getattr(thresholds, self.kind, 0)


class Places(NamedTuple):
    layout: Layout
    speller: Speller
    meanings: Meanings
    sights: Sights | None
    looks: Embed | None  # words, as vectors that can be compared with the sights

    def readings(self, goal: Sequence[Phrase], ways: Ways) -> list[Reading]:
        """Best first. `goal` is a phrase, and any that say where that is. `ways` are from the robot."""
        phrase, *anchors = goal
        if phrase.name and self.is_name(phrase):
            return [self._named(phrase.name, ways, "place", 1.0, f"{phrase.name!r} is a name of the site.")]
        said = set(words_of(phrase.text))
        alike = [self._guess(name, ways) for name in self.layout.places if said < set(bare(name))]
        if len({each.stop.waypoint for each in alike}) > 1:  # "the lab", where there are lab 1 and lab 2
            return self._distinct(
                sorted(alike, key=lambda each: ways.metres.get(each.stop.waypoint, math.inf))
            )
        meaning = self.meanings.of(f"the {phrase.text}", self._same_place)
        named = self._by_meaning(phrase.text, meaning, ways)
        if phrase.name:
            anchors.append(Phrase("at", phrase.name, phrase.name))
        # Photos show neither that a room is a garage, nor which of two doors is the back door.
        doubt = meaning.is_other_place or any(_is_sibling(phrase.text, each) for each in self.layout.places)
        homes = [each.stop.waypoint for each in named if each.chance >= _GUESS]
        seen = [each._replace(doubt=doubt) for each in self._by_sight(phrase.text, anchors, homes)]
        if meaning.is_thing or (phrase.after and not phrase.before):
            found = [*seen, *(each._replace(doubt=True) for each in named)]
        elif named and named[0].chance >= _GUESS:  # photos show a room's purpose less surely than its name
            found = [*named, *seen]
        else:
            found = sorted([*named, *seen], key=lambda each: -each.chance)
        for name in (
            *(each.name for each in anchors if each.name),
            *self.speller.alike(words_of(phrase.text)),
        ):
            found.append(self._guess(name, ways))
        if found and found[0].chance < _GUESS / 2:
            found.sort(key=lambda each: -each.chance)
        if phrase.name and phrase.before:  # "the guest bedroom" may be another than the one with the name
            guess = self._guess(phrase.name, ways)
            found = [guess, *(each._replace(doubt=True) for each in found)]
        return self._distinct(found)

    def for_use(self, wish: str, ways: Ways) -> list[Reading]:
        return self._distinct(self._by_meaning(wish, self.meanings.of(wish, self._same_place), ways))

    def landmark(self, phrase: Phrase) -> Doubles:
        """(V,): how much less it shows at each waypoint than at its best, in log-odds."""
        if phrase.name and self.is_name(phrase):
            return np.maximum(-self._outside(phrase.name), _LEAST_SHOWN)
        if not (sighting := self._look_for(phrase.text)):
            return np.zeros(len(self.layout.ids))
        shown = np.maximum(sighting.at - sighting.at.max(), _LEAST_SHOWN)
        return np.asarray(shown * logistic(sighting.scores.max() - _EVEN))

    def is_name(self, phrase: Phrase) -> bool:
        """True of "the far end of the kitchen", but not of "the guest bedroom" or "the kitchen table"."""
        if not phrase.name or (phrase.before and not phrase.before.endswith(("of the", "of"))):
            return False
        return not (phrase.after and self.meanings.of(f"the {phrase.after}", self._same_place).is_thing)

    def _named(self, name: str, ways: Ways, kind: Kind, chance: float, why: str) -> Reading:
        nearest = min(self.layout.places[name], key=lambda each: ways.metres.get(each, math.inf))
        return Reading(kind, Stop(nearest, name), chance, why)

    def _guess(self, name: str, ways: Ways) -> Reading:
        return self._named(name, ways, "place", _GUESS, f"It may mean {name!r}.")._replace(doubt=True)

    def _by_meaning(self, text: str, meaning: Meaning, ways: Ways) -> list[Reading]:
        return [
            self._named(
                name, ways, "use", chance, f"{name!r} is the nearest in meaning to {text!r}."
            )._replace(doubt=len(bare(text)) > 1 and _is_sibling(text, name))
            for name, chance in meaning.chances.items()
        ]

    def _by_sight(self, text: str, anchors: Sequence[Phrase], homes: Sequence[int]) -> list[Reading]:
        if not (self.sights and (sighting := self._look_for(text))):
            return []
        layout, found = self.layout, list[Reading]()
        beside = sum(map(self.landmark, anchors), np.zeros(len(layout.ids)))
        scores = sighting.at + beside
        most = scores.max()
        while len(found) < 3 and np.isfinite(scores[best := int(scores.argmax())]):
            centre, score = self.sights.locate(sighting, best)
            chance = logistic(_SLOPE * (score + beside[best] / 2 - _EVEN))
            chance *= math.exp(scores[best] - most)  # a far view of the same thing is no second one
            # A large thing has several sides. A bed is best met from the waypoint that is called the bedroom.
            side = next((each for each in homes if layout.gaps(*centre)[each] < _ROOM), best)
            x, y, yaw = layout.floor.approach(layout.positions[side], centre)
            stop = Stop(side, f"the {text} near {layout.describe(side)}", (x, y), yaw)
            found.append(Reading("thing", stop, float(chance), f"The survey's photos show {stop.label}."))
            scores[layout.gaps(*layout.positions[best]) <= _APART] = -np.inf
        return found

    def _look_for(self, text: str) -> Sighting | None:
        if not (self.sights and self.looks):
            return None
        return self.sights.look_for(self.looks([f"the {text}"])[0], len(self.layout.ids))

    def _outside(self, name: str) -> Doubles:
        """(V,) metres."""
        gaps = [self.layout.gaps(*self.layout.positions[each]) for each in self.layout.places[name]]
        return np.asarray(np.maximum(np.min(gaps, 0) - _ROOM, 0))

    def _same_place(self, one: str, other: str) -> bool:
        return not set(self.layout.places[one]).isdisjoint(self.layout.places[other])

    def _distinct(self, readings: Sequence[Reading]) -> list[Reading]:
        """The first stays first, since it is the one that would be driven. The rest go by their chances."""
        kept: dict[int, Reading] = {}
        if all(each.chance < 3 * _WORTH_OFFERING for each in readings):
            return []
        for each in (*readings[:1], *sorted(readings[1:], key=lambda each: -each.chance)):
            if each.chance >= _WORTH_OFFERING:
                kept.setdefault(each.stop.waypoint, each)
        return list(kept.values())[:3]


def landmarks_of(layout: Layout, sights: Sights, things: Floats) -> dict[str, str]:
    """By waypoint, a common thing that shows best there. `things` are the vectors of things.txt."""
    found = {}
    for name, vector in zip(listed("things"), things, strict=True):
        sighting = sights.look_for(vector, len(layout.ids))
        if sighting.scores.max() > _EVEN + 1 and name not in _EVERYWHERE:
            found[layout.ids[sighting.at.argmax()]] = name
    return found


def _is_sibling(text: str, name: str) -> bool:
    """The back door is not the front door, nor aisle 7 aisle 1, however alike they sound to a model."""
    said, own = bare(text), bare(name)
    if not said or len(own) < 2 or said == own:
        return False
    is_labelled = said[:-1] == own[:-1] and (len(own[-1]) == 1 or not own[-1].isalpha())
    return is_labelled or (said[-1] == own[-1] and own[-1] not in _ANY_PLACE)
