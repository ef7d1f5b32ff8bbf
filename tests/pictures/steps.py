"""One step, told with pictures or with features."""

import numpy as np

from vlnse_client import Candidate, Observation

HEADING = 2.0
DIRECTIONS = [
    (-2.0, 0.0),
    (0.3, 0.4),
    (2.9, -0.3),
    (-2.6, 0.1),
    (-2.1, 0.0),
]  # heading from HEADING, elevation
SHOWING = [12, 28, 9, 23, 12]  # the view nearest to each


def with_panorama(picture, heading=0.0):
    candidates = [Candidate(str(number), *angles) for number, angles in enumerate(DIRECTIONS)]
    return Observation(HEADING, 0.0, candidates, panorama_picture=picture, panorama_heading=heading)


def with_features(views):
    candidates = [
        Candidate(str(number), *angles, views[SHOWING[number]]) for number, angles in enumerate(DIRECTIONS)
    ]
    return Observation(HEADING, 0.0, candidates, views)


def scores(client, *observations):
    with client.episode("Pass the sofa and stop.") as episode:
        return np.array([episode.step(observation, timeout=300).scores for observation in observations])
