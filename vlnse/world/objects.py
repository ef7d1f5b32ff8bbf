"""The objects in view, as REVERIE's agents see them: one part of an observation, with a row for each."""

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.world.observation import MAX_ELEVATION, MAX_HEADING

OBJECTS, OBJECT_SCORES = "objects", "object_scores"  # the part, and the output that has a score for each row
MAX_OBJECTS = 128  # at one step. No viewpoint of REVERIE has more than 60

# A row is an object's features, and then these: its direction, given as a candidate's is, and its box's size.
HEADING, ELEVATION, WIDTH, HEIGHT = range(-4, 0)
GEOMETRY = 4
VIEW_PIXELS = np.array([640, 480], np.float32)  # of the view in which a box is measured
_MOST_ANGLES = np.array([MAX_HEADING, MAX_ELEVATION])


def geometry_fault(rows: Floats) -> tuple[int, str] | None:
    """The first of these finite rows whose direction or size is in the wrong unit, and what is wrong."""
    angles, sizes = rows[:, HEADING:WIDTH], rows[:, WIDTH:]
    turned = np.any(np.abs(angles) > _MOST_ANGLES, axis=1)
    # Some files count both ends of a box, so it may be a pixel or two larger than its view.
    odd = ((sizes != 0) & ((sizes < 1) | (sizes > VIEW_PIXELS + 2))).any(1)
    if not (turned | odd).any():
        return None
    heading, elevation, width, height = rows[row := int((turned | odd).argmax()), HEADING:].tolist()
    if turned[row]:
        return row, f"has heading {heading:g} and elevation {elevation:g}: are they in degrees? Give radians"
    return row, f"is {width:g} wide and {height:g} high. Give its box's size in pixels of a 640 x 480 view"
