"""A step with a panorama and four candidates, against the usual way, in turns within one run.

Ours sends the JPEG to the server. The usual way decodes it, cuts all 36 views, encodes them with
transformers' processor and model, and sends the features to the same server. It is given our own cutter,
and the quicker of two batch sizes. The members are full-size PREVALENTs with seeded weights.

It also times steps that send features, alone and beside robots that send pictures without a pause.
"""

import io
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer
from PIL import Image

from benchmarks.painting import make_picture_bundle, saved, scenery
from benchmarks.servers import serving
from vlnse.base.machine import reuse_freed_memory
from vlnse.base.terminal import print_json
from vlnse.pictures.projection import cut_panorama
from vlnse.pictures.torch_encoder import load_encoder, load_processor
from vlnse.world.observation import VIEW_HEADINGS, VIEWS
from vlnse_client import Candidate, Client, Decision, Observation

INSTRUCTION = "Walk past the sofa, turn left at the stairs and stop by the door."
SHOWING = (12, 15, 17, 20)  # the candidates' views
PICTURE_ROBOTS = 4


def with_picture(photo: bytes) -> Observation:
    candidates = [Candidate(str(view), VIEW_HEADINGS[view], 0.0) for view in SHOWING]
    return Observation(0.0, 0.0, candidates, panorama_picture=photo, panorama_heading=0.0)


def usual_way(photo: bytes, processor: Any, model: Any, batch: int) -> Observation:
    views = list(cut_panorama(Image.open(io.BytesIO(photo)).convert("RGB")))
    pixels = processor(views, return_tensors="pt")["pixel_values"]
    with torch.inference_mode():
        features = torch.cat([model(part).pooler_output.flatten(1) for part in pixels.split(batch)]).numpy()
    return Observation(0.0, 0.0, [Candidate(str(v), VIEW_HEADINGS[v], 0.0, features[v]) for v in SHOWING])


def timed_step(client: Client, observe: Callable[[], Observation]) -> tuple[float, Decision]:
    with client.episode(INSTRUCTION) as episode:
        began = time.perf_counter()
        decision = episode.step(observe())
        return 1000 * (time.perf_counter() - began), decision


def feature_steps(client: Client, seen: Observation) -> dict[str, float]:
    times = []
    with client.episode(INSTRUCTION) as episode:
        for _ in range(100):
            times.append(1000 * episode.step(seen).total_seconds)
            time.sleep(0.02)
    return {"p50": median(times), "p95": float(np.percentile(times, 95))}


def beside_pictures(client: Client, seen: Observation, photo: bytes) -> dict[str, float]:
    done = threading.Event()

    def robot() -> None:
        with client.episode(INSTRUCTION) as episode:
            while not done.is_set():
                episode.step(with_picture(photo))

    with ThreadPoolExecutor(PICTURE_ROBOTS) as pool:
        robots = [pool.submit(robot) for _ in range(PICTURE_ROBOTS)]
        try:
            time.sleep(0.5)
            return feature_steps(client, seen)
        finally:
            done.set()
            for each in robots:
                each.result()


def main(
    encoder: str = "microsoft/resnet-50",
    panorama: Annotated[Path | None, typer.Option(help="By default, a generated 5376 x 2688 JPEG.")] = None,
    members: int = 1,
    rounds: int = 3,
) -> None:
    reuse_freed_memory()
    photo = panorama.read_bytes() if panorama else saved(scenery(5376, 2688), "JPEG", quality=92)
    small = saved(Image.open(io.BytesIO(photo)).resize((1920, 960)), "JPEG", quality=92)
    processor, model = load_processor(encoder), transformers.AutoModel.from_pretrained(encoder)
    ways: dict[str, Callable[[], Observation]] = {
        "ours": partial(with_picture, photo),
        "ours_1920_wide": partial(with_picture, small),
        **{f"usual_by_{size}": partial(usual_way, photo, processor, model, size) for size in (6, VIEWS)},
    }
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden": 768, "text_layers": 9, "step_layers": 4}
        spec = load_encoder(encoder).spec
        bundle = make_picture_bundle(
            Path(folder) / "bundle", spec, ["prevalent"] * members, calibration=None, **sizes
        )
        with serving(bundle) as server, Client(server.address, timeout=120) as client:
            seen = ways["usual_by_6"]()  # which warms it up
            timed_step(client, ways["ours"])
            runs = [{name: timed_step(client, way) for name, way in ways.items()} for _ in range(rounds)]
            step_ms = {name: median(run[name][0] for run in runs) for name in ways}
            difference = runs[0]["ours"][1].scores - runs[0]["usual_by_6"][1].scores
            print_json(
                {
                    "encoder": encoder,
                    "step_ms": step_ms,
                    "speedup": min(step_ms["usual_by_6"], step_ms[f"usual_by_{VIEWS}"]) / step_ms["ours"],
                    "score_difference": float(np.abs(difference).max()),
                }
            )
            print_json(
                {
                    "feature_step_ms_alone": feature_steps(client, seen),
                    "feature_step_ms_beside_pictures": beside_pictures(client, seen, photo),
                    "server_peak_mb": server.memory_mb("VmHWM"),
                }
            )
