"""The real server, with a runtime that misbehaves on cue: the agent's heading is the cue."""

import math
import time
from dataclasses import replace

from vlnse.ensemble.engine import Ensemble
from vlnse_server.cli import main

RAISE, SLOW, HANG, NAN = -1.0, -2.0, -3.0, -4.0
SECONDS = {SLOW: 0.5, HANG: 3.0}

sound_step = Ensemble.step


def step(self, states, observations, pool=None):
    headings = [float(seen.heading) for seen in observations]
    time.sleep(max(SECONDS.get(heading, 0) for heading in headings))
    if RAISE in headings:
        raise RuntimeError(f"failed on {states[0].instruction.text}")
    poisoned = [replace(seen, elevation=math.nan) if seen.heading == NAN else seen for seen in observations]
    return sound_step(self, states, poisoned, pool)


if __name__ == "__main__":
    Ensemble.step = step
    main()
