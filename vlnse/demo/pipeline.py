"""Generate, train, search, export, serve and drive, with the code of the real commands."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.locks import LOCK, locked
from vlnse.base.terminal import note, progress
from vlnse.demo.houses import write_world
from vlnse.demo.tour import show_episode
from vlnse.evaluation.remote import RemoteEnsemble
from vlnse.search import summary
from vlnse.search.run import search
from vlnse.search.strategy import Settings
from vlnse.training.config import resolve_config
from vlnse.training.setup import set_up
from vlnse.training.trainer import train
from vlnse.world.features import ViewFeatures, open_features
from vlnse.world.splits import Split, load_split
from vlnse_export.bundling import export_ensemble

SYNTHETIC = (
    "These houses are synthetic. They show the pipeline at work, and say nothing about results on R2R."
)
SHOWN = 2  # episodes


def run_demo(folder: Path) -> dict[str, Any]:
    """Snapshots and ensemble are chosen on val_seen, so val_unseen's houses are new to all of it."""
    with locked(folder):
        _claim(folder)
        return _run(folder)


def _run(folder: Path) -> dict[str, Any]:
    note(f"1/5  Furnishing houses in {folder}. {SYNTHETIC}")
    world = write_world(folder)
    features = open_features(world.features)

    note("\n2/5  Training one tiny Recurrent VLN-BERT, keeping a snapshot from each period.")
    config = resolve_config({"arch": "prevalent", "preset": "tiny", "val_split": "val_seen"})
    train(set_up(config, world.data, features), folder / "run", torch.device("cpu"), Group())

    note("\n3/5  Searching for the best ensemble of at least three of those snapshots.")
    # One snapshot can master these houses, and would have nobody to vote with.
    settings = Settings(min_size=3)
    best = folder / "best.json"
    findings = search(
        [folder / "run"], load_split(world.data, "val_seen"), world.features, best, settings, Group()
    )
    note(summary.as_text(findings, best))

    note("\n4/5  Exporting it to ONNX.")
    bundle = best.with_suffix(".bundle")
    manifest = export_ensemble(best, bundle)

    note("\n5/5  Serving it, and driving a client through houses that it has never seen.")
    unseen = load_split(world.data, "val_unseen")
    with _serving(bundle) as address:
        for episode in unseen.episodes[:: len(unseen.episodes) // SHOWN]:
            show_episode(address, unseen, features, episode)
        metrics = _drive(address, unseen, features, "Unseen houses")
        shuffled = _drive(address, _shuffled(unseen), features, "Instructions shuffled")
    members = [member.name for member in manifest.spec.members]
    return {
        **metrics,
        "shuffled_sr": shuffled["sr"],
        "members": members,
        "synthetic": True,
        "folder": str(folder),
    }


def things_to_try(folder: Path) -> list[str]:
    def inside(name: str) -> str:
        return shlex.quote(str(folder / name))

    world = f"--data {inside('data')} --features {inside('features.tsv')}"
    return [
        f"vlnse report --ensemble {inside('best.json')} {world} --split val_unseen",
        f"vlnse train --arch envdrop --preset tiny {world} --out {inside('envdrop')}",
        f"vlnse-server --bundle {inside('best.bundle')}",
        f"vlnse eval --server localhost:50051 {world} --split val_unseen",
        "vlnse-client load localhost:50051 --concurrency 16",
    ]


def _claim(folder: Path) -> None:
    label = folder / "ABOUT.txt"
    if any(path.name != LOCK for path in folder.iterdir()) and not (
        label.exists() and label.read_text().startswith("Made by `vlnse demo`")
    ):
        raise InputError(f"{folder} holds files that are not the demo's. Choose another --out.")
    label.write_text(f"Made by `vlnse demo`, which rewrites it when run again. {SYNTHETIC}\n")


@contextmanager
def _serving(bundle: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "vlnse_server", "--bundle", str(bundle), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            line = ""
            for line in server.stderr:
                if line.startswith("{") and (event := json.loads(line))["event"] == "ready":
                    yield event["address"]
                    return
            raise InputError(f"The server did not start. {line}")
        finally:
            server.terminate()


def _drive(address: str, split: Split, features: ViewFeatures, label: str) -> dict[str, float]:
    with progress(label, len(split.episodes)) as advance:
        return RemoteEnsemble(address).evaluate(split, features, 32, False, advance).metrics()


def _shuffled(split: Split) -> Split:
    """An agent that ignored language would do as well on these."""
    order = np.random.default_rng(0).permutation(len(split.episodes))
    return split.subset(
        replace(episode, instruction=split.episodes[other].instruction)
        for episode, other in zip(split.episodes, order, strict=True)
    )
