"""The real server, with a runtime that misbehaves on cue: the agent's heading is the cue."""

import math
import time
from dataclasses import replace

from vlnse.ensemble.engine import Ensemble
from vlnse_server.cli import main

RAISE, SLOW, HANG, NAN = -1.0, -2.0, -3.0, -4.0
SECONDS = {SLOW: 0.5, HANG: 3.0}

sound_work = Ensemble.step_work


def step_work(self, states, spaces):
    headings = [float(space.seen.heading) for space in spaces]
    for space in spaces:
        if space.seen.heading == NAN:
            space.seen = replace(space.seen, elevation=math.nan)
    work = sound_work(self, states, spaces)

    def first_part():
        time.sleep(max(SECONDS.get(heading, 0) for heading in headings))
        if RAISE in headings:
            raise RuntimeError(f"failed on {states[0].instruction.text}")
        return work.parts[0]()

    return work._replace(parts=[first_part, *work.parts[1:]])


if __name__ == "__main__":
    Ensemble.step_work = step_work
    main()
