"""All that has to be checked on a GPU, in under ten minutes. One file gets every result and failure."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import transformers
from typer import Exit, Option

from benchmarks.members import make_full_size, make_member
from benchmarks.painting import write_panoramas
from vlnse import __version__
from vlnse.base.devices import choose_device
from vlnse.base.files import check_output, holds_keys, write_json
from vlnse.base.terminal import note
from vlnse.demo.houses import FEATURE_WIDTH, write_world
from vlnse.members.snapshot import SUFFIX, save_snapshot
from vlnse.world.splits import load_split
from vlnse.world.text import tokenizer_from_texts

SECONDS = 570  # for everything
_KEPT_CHARS = 4000  # of what a stage printed


class Stage(NamedTuple):
    name: str
    share: int  # of the time that is left. What an earlier stage does not use goes to the later ones
    command: Sequence[object]  # what follows `python -m`


def main(
    out: Path = Path("gpu-results.json"),
    device: Literal["cpu", "cuda"] = "cuda",
    tiny: Annotated[bool, Option(help="Rehearse with tiny models, as on a CPU.")] = False,
    peer: Annotated[str | None, Option(help="As for `serving`, with PREVALENT.")] = None,
    duet_peer: Annotated[str | None, Option(help="The same, with DUET.")] = None,
) -> None:
    """The GPU tests, serving, eval, training and pictures. It goes on past a failure."""
    deadline, chosen = time.monotonic() + SECONDS, choose_device(device)
    check_output(out, "an earlier run's results", holds_keys("device", "stages"))
    card = torch.cuda.get_device_name(chosen) if device == "cuda" else "cpu"
    results: dict[str, Any] = {"device": card, "vlnse": __version__, "torch": torch.__version__, "stages": {}}
    with tempfile.TemporaryDirectory() as folder:
        stages = _stages(Path(folder), device, tiny, {"prevalent": peer, "duet": duet_peer})
        for place, stage in enumerate(stages):
            seconds = (deadline - time.monotonic()) * stage.share / sum(each.share for each in stages[place:])
            results["stages"][stage.name] = result = run_stage(
                stage.command, seconds, {"VLNSE_CACHE": folder}
            )
            write_json(out, results)
            note(f"{stage.name}: {result['outcome']} in {result['seconds']:.0f} s")
    print(f"Wrote {out}.")
    if any(each["outcome"] != "passed" for each in results["stages"].values()):
        raise Exit(1)


def run_stage(command: Sequence[object], seconds: float, settings: dict[str, str]) -> dict[str, Any]:
    began, words = time.monotonic(), [sys.executable, "-m", *map(str, command)]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            words, stdout=output, stderr=output, env=os.environ | settings, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with suppress(ProcessLookupError):  # with any server that it started
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    rows, rest = [], []
    for line in lines:
        try:
            rows.append(dict(json.loads(line)))
        except (TypeError, ValueError):
            rest.append(line)
    printed = "\n".join(rest)[-_KEPT_CHARS:]
    return {"outcome": outcome, "seconds": time.monotonic() - began, "rows": rows, "printed": printed}


def _stages(folder: Path, device: str, tiny: bool, peers: dict[str, str | None]) -> list[Stage]:
    """It also writes their inputs. Nothing is downloaded."""
    world = write_world(folder, houses=10, unseen=2 if tiny else 20)
    given = "--data", world.data, "--features", world.features, "--device", device
    files = {arch: _write_members(folder / arch, arch, tiny) for arch in peers}
    in_houses = _write_members(folder / "houses", "duet", tiny, world.data)

    def serving(arch: str, *flags: str, peer: str | None = None) -> list[object]:
        flags += ("--peer", peer) if peer else ()
        load = ["--episodes", 4, "--passes", 2] if tiny else ["--episodes", 32, "--passes", 12]
        return ["benchmarks", "serving", "--ensemble", files[arch], "--device", device, *load, *flags]

    forms = ["--form", "torch-fp32"] + (["--form", "torch-fp16"] if device == "cuda" else [])
    tests = ["-m", "gpu"] if device == "cuda" else ["-k", "cpu and few_recordings"]
    training = (
        "--arch",
        "duet",
        "--preset",
        "tiny" if tiny else "paper",
        "--iterations",
        6,
        "--set",
        "periods=1",
    )
    pictures = write_panoramas(folder / "photos", 3), "--encoder", _write_encoder(folder / "encoder", tiny)
    return [
        Stage("tests", 5, ["pytest", "-q", "--tb=short", "-n", 2, *tests, "tests"]),
        Stage("serving PREVALENT", 5, serving("prevalent", *forms, peer=peers["prevalent"])),
        Stage("serving DUET", 6, serving("duet", *forms, peer=peers["duet"])),
        Stage(
            "eval", 2, ["vlnse", "eval", "--ensemble", in_houses, *given, "--split", "val_unseen", "--json"]
        ),
        Stage(
            "training",
            2,
            ["vlnse", "train", *given, *training, "--val-split", "val_seen", "--out", folder / "run"],
        ),
        Stage(
            "pictures", 1, ["vlnse", "features", *pictures, "--device", device, "--out", folder / "photos.h5"]
        ),
        Stage("serving a bundle", 3, serving("prevalent", "--form", "fp32", "--no-plain")),
    ]


def _write_members(folder: Path, arch: str, tiny: bool, data: Path | None = None) -> Path:
    """One member four times over, which takes as long as four. With `data`, it reads those houses."""
    settings: dict[str, Any] = {}
    if data:
        texts = [each.instruction for each in load_split(data, "train").episodes]
        tokenizer = tokenizer_from_texts("word-pieces", texts, 1)
        settings = {"vocab_size": tokenizer.size, "width": FEATURE_WIDTH}
    member = make_member(arch, **settings) if tiny else make_full_size(arch, **settings)
    save_snapshot(folder / f"member{SUFFIX}", replace(member, tokenizer=tokenizer) if data else member)
    write_json(file := folder / "four.json", {"members": [f"member{SUFFIX}"] * 4})
    return file


def _write_encoder(folder: Path, tiny: bool) -> Path:
    """A ViT-B/16 with seeded weights."""
    sizes: dict[str, Any] = (
        {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 48} if tiny else {}
    )
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor"})
    return folder
