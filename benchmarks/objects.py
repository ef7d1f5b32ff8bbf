"""What REVERIE's objects add to a step: the same walks with them and without, in turns within one run."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import workload
from benchmarks.members import make_full_size
from benchmarks.rows import show
from benchmarks.servers import serving
from vlnse.base.precisions import Precision
from vlnse.evaluation.remote import to_client
from vlnse_client import Client, Object
from vlnse_export.bundling import Options, export_members

COUNTS = (0, 4, 7, 20, 60)  # at every step


def main(precision: Precision = "fp32", members: int = 4, episodes: int = 8) -> None:
    """Milliseconds for a step of full-size members through the server, by the number of objects in view."""
    team, random = [make_full_size("duet-reverie")] * members, np.random.default_rng(0)
    objects = [Object(str(n), n / 10, 0.1, 80, 60, random.random(768)) for n in range(COUNTS[-1])]
    times: dict[int, list[float]] = {count: [] for count in COUNTS}
    with tempfile.TemporaryDirectory() as folder:
        manifest = export_members(
            team, "sum", bundle := Path(folder, "b"), {}, Options(precision, min_agreement=0)
        )
        with serving(bundle) as server, Client(server.address) as client:
            served = client.describe()
            for script in workload.generated(episodes, manifest.spec, 0):
                for count in COUNTS:
                    with client.episode(script.instruction) as episode:
                        for seen in script.observations:
                            sent = replace(to_client(seen, served), parts=None, objects=objects[:count])
                            began = time.perf_counter()
                            episode.step(sent)
                            times[count].append(1000 * (time.perf_counter() - began))
    for count, own in times.items():
        show({"objects": count, "step_ms": median(own), "times_none": median(own) / median(times[0])})
