from contextlib import contextmanager, suppress

import numpy as np

from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.protocol.sources import BundleSource
from vlnse.recordings.changes import find_changes
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.replay import replay


@contextmanager
def recording(bundle, folder, *flags, **options):
    """A server that has written everything by the end of the block."""
    with serving(bundle, "--record", folder, "--drain-seconds", 0, *flags, **options) as server:
        yield server
        server.process.terminate()
        server.process.wait(30)


def recorded_steps(folder):
    with suppress(InputError):
        return sum(len(each.steps) for each in Recordings([folder]))


def replayed_exactly(bundle, folder):
    """The numbers of episodes and steps. Scores count too, as seeded members may always choose alike."""
    for each in replay(BundleSource(bundle, "cpu").load(), Recordings([folder]), None):
        for step, outcome in zip(each.episode.steps, each.outcomes, strict=True):
            np.testing.assert_allclose(outcome.member_scores.ravel(), step.decision.member_scores, atol=1e-5)
    found = changes(bundle, folder)
    assert found.agreement == 1
    return found.episodes, found.steps


def changes(bundle, *folders):
    return find_changes(BundleSource(bundle, "cpu").load(), Recordings(folders))
