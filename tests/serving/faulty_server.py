"""The real server, with a runtime that misbehaves on cue: the agent's heading is the cue.

So is a file in $SICKNESS that has the process's id for its name. While it says "raise" or "nan", every batch
does that. While it says "once", the next one raises, and "encoder" spoils pictures' features.
"""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

from vlnse.bundle.encoder import OnnxEncoder
from vlnse.ensemble.engine import Ensemble
from vlnse.runtimes.onnx_backend import Graph
from vlnse_server.bundles import Bundles
from vlnse_server.cli import main

RAISE, SLOW, HANG, NAN, BUSY, CRAMP, NO_RELOAD = -1.0, -2.0, -3.0, -4.0, -5.0, -6.0, -7.0
SECONDS = {SLOW: 0.5, HANG: 3.0, BUSY: 0.1}

sound_work, sound_start = Ensemble.step_work, Ensemble.start_work
sound_budget, cramps = Bundles.episode_budget.fget, []
sound_run, sound_encode, sound_reload = Graph.run, OnnxEncoder.encode, Bundles.reload


def read_cue():
    cue = Path(os.environ["SICKNESS"], str(os.getpid()))
    return cue, cue.read_text() if cue.exists() else None


def encode(self, pixels):
    return sound_encode(self, pixels) * (math.nan if read_cue()[1] == "encoder" else 1)


def run(self, feeds):
    cue, sickness = read_cue()
    if sickness == "once":
        cue.write_text("")
    if sickness in ("raise", "once"):
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
    results = sound_run(self, feeds)
    return [each * math.nan if sickness == "nan" and each.dtype.kind == "f" else each for each in results]


def step_work(self, states, spaces):
    cramps.extend(space for space in spaces if space.seen.heading == CRAMP)
    headings = [float(space.seen.heading) for space in spaces]
    if NO_RELOAD in headings:  # as if its episodes had taken all its memory
        Bundles.reload = lambda bundles, _, *rest: sound_reload(bundles, 2**60, *rest)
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
    """It shrinks to nothing on cue, or is what $EPISODE_BUDGET says."""
    return 0 if cramps else int(os.environ.get("EPISODE_BUDGET") or sound_budget(bundles))


if __name__ == "__main__":
    Ensemble.step_work, Ensemble.start_work = step_work, start_work
    Bundles.episode_budget = property(episode_budget)
    if "SICKNESS" in os.environ:
        Graph.run, OnnxEncoder.encode = run, encode
    main()
