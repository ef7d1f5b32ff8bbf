"""A building that is turned or mirrored is another building, whose instructions are known."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlnse.world.episodes import Episode
from vlnse.world.objects import HEADING, OBJECTS
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, Observation, Part, nearest_view

_SIDE = re.compile(r"\b(left|right)(?=s?\b|most|hand|side|ward)", re.IGNORECASE)
# "Right" also means "exactly", so it is surely a side only after one of these words, or before one of those.
_BEFORE_A_SIDE = (
    "turn|turns|turned|turning|veer|veering|bear|curve|curves|make|take|the|a|your|its|another|to|on|"
    "first|second|third|next|last|immediate|far|farthest|slight|slightly|hard|sharp|quick|degrees"
)
_AFTER_A_SIDE = "and|then|again|of|side|hand|turn|corner|wall|until"
_SURE_SIDE = re.compile(
    rf"\b(?:{_BEFORE_A_SIDE})\s+right\b|\bright(?=\s*(?:[.,;:!)]|$)|[\s-]+(?:{_AFTER_A_SIDE})\b)"
    r"|\b(?:left(?:s|most|hand|side|wards?)?|right(?:s|most|hand|side|wards?))\b",
    re.IGNORECASE,
)
_LIKE_A_SIDE = re.compile(r"\b(?:lef|rig)|(?<!\bb)(?<!\bup)(?:left|right)", re.IGNORECASE)  # typos too
_FALSE_IN_A_MIRROR = re.compile(
    r"clock.?wise|o.?clock"
    r"|\bright[\s-]+angle|\b(?:all|just|is|that.s)\s+right\b(?!\s+of\b)"
    r"|\bthe\s+right\s+(?:way|direction|place|spot|track)\b"  # the correct one
    r"|\b(?:left|right|a|u)[\s-]+turn\s+right\b"  # "make a left turn right before the door"
    r"|\b(?:you|ve|have|has|had|having|just|already|was|were|been)\s+left\b(?!\s+of\b)"  # of "to leave"
    r"|\bleft\s+(?:open|ajar)\b",
    re.IGNORECASE,
)
_COMPASS = re.compile(r"\b(north|south|east|west)", re.IGNORECASE)


class Symmetry(NamedTuple):
    """Mirror first, then turn. A view's features are taken to be the same in a mirror."""

    mirrored: bool = False
    quarter_turns: int = 0  # clockwise. Whole ones keep walls along the axes, as most maps have them

    def applied_to(self, seen: Observation) -> Observation:
        if self == AS_IT_IS:
            return seen
        assert seen.panorama is not None and seen.positions is not None
        sign, turn = -1 if self.mirrored else 1, self.quarter_turns * np.pi / 2
        parts = {}
        if objects := seen.parts.get(OBJECTS):
            parts[OBJECTS] = Part(rows := objects.values.copy(), objects.ids)
            rows[:, HEADING] *= sign
        return Observation(
            (sign * seen.heading + turn) % (2 * np.pi),
            seen.elevation,
            seen.ids,
            seen.features,
            sign * seen.headings,
            seen.elevations,
            seen.panorama.take(_VIEWS[self], axis=0),
            seen.viewpoint,
            seen.positions @ _AXES[self],
            parts,
        )


AS_IT_IS = Symmetry()
_TURNS = {Symmetry(sign < 0, n): (sign, n * np.pi / 2) for sign in (1, -1) for n in range(4)}
# The original view that each view shows, and what takes an original (x, y, z) to the new one.
_VIEWS = {
    key: nearest_view(sign * (VIEW_HEADINGS - turn), VIEW_ELEVATIONS) for key, (sign, turn) in _TURNS.items()
}
_AXES = {
    key: np.round(
        [[sign * np.cos(turn), -sign * np.sin(turn), 0], [np.sin(turn), np.cos(turn), 0], [0, 0, 1]]
    )
    for key, (sign, turn) in _TURNS.items()
}


def draw_symmetry(instruction: str, random: np.random.Generator) -> Symmetry:
    """One that `mirrored_words` can follow."""
    mirrored, quarter_turns = divmod(int(random.integers(8)), 4)
    if _COMPASS.search(instruction):
        return AS_IT_IS
    return Symmetry(bool(mirrored) and can_be_mirrored(instruction), quarter_turns)


def can_be_mirrored(instruction: str) -> bool:
    """Whether each "left" and "right" is surely a side. Text with neither may be in another language."""
    return bool(
        _SIDE.search(instruction)
        and not _FALSE_IN_A_MIRROR.search(instruction)
        and not _LIKE_A_SIDE.search(_SURE_SIDE.sub(" ", instruction))
    )


def mirrored_words(episode: Episode) -> Episode:
    """With "left" and "right" exchanged."""

    def swap(text: str) -> str:
        return _SIDE.sub(lambda side: "right" if side[0].lower() == "left" else "left", text)

    parts = episode.sub_instructions and tuple(tuple(map(swap, part)) for part in episode.sub_instructions)
    return replace(episode, instruction=swap(episode.instruction), sub_instructions=parts)
