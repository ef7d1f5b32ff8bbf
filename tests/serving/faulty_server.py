"""The real server, with a runtime that misbehaves on cue: the agent's heading is the cue."""

import math
import time
from dataclasses import replace

from vlnse.ensemble.engine import Ensemble
from vlnse_server.bundles import Bundles
from vlnse_server.cli import main

RAISE, SLOW, HANG, NAN, BUSY, CRAMP = -1.0, -2.0, -3.0, -4.0, -5.0, -6.0
SECONDS = {SLOW: 0.5, HANG: 3.0, BUSY: 0.1}

sound_work, sound_start = Ensemble.step_work, Ensemble.start_work
sound_budget, cramps = Bundles.episode_budget.fget, []


def step_work(self, states, spaces):
    cramps.extend(space for space in spaces if space.seen.heading == CRAMP)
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


def start_work(self, instructions):
    """An instruction that ends in "busy" is slow to start."""
    work = sound_start(self, instructions)

    def first_part():
        time.sleep(0.25 * sum(each.text.endswith("busy") for each in instructions))
        return work.parts[0]()

    return work._replace(parts=[first_part, *work.parts[1:]])


def episode_budget(bundles):
    """It shrinks to nothing on cue."""
    return 0 if cramps else sound_budget(bundles)


if __name__ == "__main__":
    Ensemble.step_work, Ensemble.start_work = step_work, start_work
    Bundles.episode_budget = property(episode_budget)
    main()
