"""How long a robot waits for an instruction to be understood, through a real server."""

import statistics
import time
from pathlib import Path

from benchmarks.servers import serving
from vlnse.base.terminal import print_json
from vlnse.commissioning.build import bundle_of, current_layout
from vlnse.commissioning.trial import read_cases
from vlnse_client import Client


def main(site: Path, sentences: Path) -> None:
    """Milliseconds by kind of answer. Each sentence is given once, since the server remembers phrases."""
    starts = {case.text: case.start for case in read_cases(sentences, current_layout(site))}
    times: dict[str, list[float]] = {}
    with serving(bundle_of(site)) as server, Client(server.address) as client:
        client.describe()
        for text, start in starts.items():
            began = time.perf_counter()
            kind = client.understand(text, *start).kind
            times.setdefault(kind, []).append(1000 * (time.perf_counter() - began))
    print_json(
        {kind: {"median_ms": statistics.median(own), "most_ms": max(own)} for kind, own in times.items()}
    )
