"""A building that is turned or mirrored is another building, whose instructions are known."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlnse.world.episodes import Episode
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, Observation, nearest_view

_SIDE = re.compile(r"\b(left|right)(?=\b|most|hand|ward)", re.IGNORECASE)
_CLOCK = re.compile(r"clockwise|o.?clock", re.IGNORECASE)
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
    """One that `mirrored_words` can follow. Text with no "left" or "right" may be in another language."""
    mirrored, quarter_turns = divmod(int(random.integers(8)), 4)
    if _COMPASS.search(instruction):
        return AS_IT_IS
    return Symmetry(
        bool(mirrored and _SIDE.search(instruction) and not _CLOCK.search(instruction)), quarter_turns
    )


def mirrored_words(episode: Episode) -> Episode:
    """With "left" and "right" exchanged."""

    def swap(text: str) -> str:
        return _SIDE.sub(lambda side: "right" if side[0].lower() == "left" else "left", text)

    parts = episode.sub_instructions and tuple(tuple(map(swap, part)) for part in episode.sub_instructions)
    return replace(episode, instruction=swap(episode.instruction), sub_instructions=parts)
