"""A ring of depth views, and the waypoints that a predictor finds in it (Hong et al. 2022)."""

from typing import NamedTuple, Protocol

import numpy as np

from vlnse.base.arrays import Bools, Floats
from vlnse.base.errors import InputError
from vlnse.world.observation import RING

SIDE = 256  # pixels
FARTHEST = 10.0  # metres. The depth encoder reads depths as shares of this
# A heat map's row r lies 3r degrees to the right, and its column c is 0.25 (c + 1) metres away.
ROWS, COLUMNS = 120, 12
_PICKS = 5
_BLIND = 0.95  # a view with this share of holes shows nothing
_SAMPLED = np.s_[:, 2::4, 2::4]


class DepthModel(Protocol):
    def sense(self, depths: Floats) -> tuple[Floats, Floats]:
        """(12, 256, 256) from `read_depths`, to each view's features (12, width) and the heat map."""


class Depths(NamedTuple):
    shares: Floats  # (12, 256, 256), from 0 to 1. A hole is 0, as it was in training
    blind: Bools  # (12,)


class Waypoint(NamedTuple):
    row: int
    column: int

    @property
    def heading(self) -> float:
        """From the agent's, clockwise."""
        return 2 * np.pi * self.row / ROWS

    @property
    def metres(self) -> float:
        return 0.25 * (self.column + 1)


def read_depths(metres: Floats) -> Depths:
    """As in ROS, NaN and -inf are holes, and +inf is beyond the camera's range."""
    sample = metres[_SAMPLED]
    is_read = np.isfinite(sample) & (sample != 0)
    blind, readings = is_read.mean((1, 2)) <= 1 - _BLIND, sample[is_read]
    if blind.sum() > RING // 2:
        raise InputError(
            f"{blind.sum()} of the {RING} depth views have next to no readings: they hold 0, NaN or "
            "infinity. Check the depth camera."
        )
    # Half of what a level camera sees is the floor, and some way out is always in view.
    if (near := np.quantile(readings, 0.25)) < 0:
        raise InputError("Many depths are negative. Give metres along the camera's axis, growing forwards.")
    if near > 2.5 * FARTHEST:
        raise InputError(
            f"Three quarters of the depths are over {near:.0f}: are they millimetres or centimetres? Give "
            "metres."
        )
    if readings.max() <= 1:
        raise InputError(
            "No depth is over 1. Are they scaled from 0 to 1, as Habitat's NORMALIZE_DEPTH leaves them? Give "
            "metres, which are ten times those."
        )
    shares: Floats = np.fmax(metres, np.float32(0))
    np.minimum(shares, FARTHEST, out=shares)
    shares /= FARTHEST
    return Depths(shares, blind)


def pick_waypoints(heat: Floats) -> list[Waypoint]:
    """The authors' non-maximum suppression of a (120, 12) heat map, with its quirks."""
    padded, picks = np.vstack([heat[-1], heat, heat[0]]), []
    for _ in range(_PICKS):
        row, column = divmod(int(padded.argmax()), COLUMNS)
        padded[max(0, row - 4 - (column == 0)) : row + 6, : column + 8] = -np.inf
        if 0 < row <= ROWS:
            picks.append(Waypoint(row - 1, column))
    return sorted(picks)


def sample_depths(seed: int = 0) -> Floats:
    """Made-up views, on which two implementations are compared. They are shares of FARTHEST."""
    coarse = np.random.default_rng(seed).uniform(0.05, 0.8, (RING, 8, 8)).astype(np.float32)
    return coarse.repeat(SIDE // 8, 1).repeat(SIDE // 8, 2)
