"""Opening a bundle: nothing is served from one that is damaged or that misbehaves on this device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vlnse.bundle.manifest import (
    RECORDING,
    TOKENIZER,
    Manifest,
    check_unchanged,
    member_folder,
    read_manifest,
    verify_files,
)
from vlnse.bundle.recording import TOLERANCE, load_recording, play, worst_errors
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.onnx_runtime import OnnxRuntime
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.errors import InputError
from vlnse.files import read_text
from vlnse.machine import threads_per_member, usable_cores
from vlnse.text import Tokenizer


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    ensemble: Ensemble

    @property
    def id(self) -> str:
        return self.manifest.id


def load_bundle(path: Path, device: str = "auto") -> Bundle:
    manifest = read_manifest(path)
    verify_files(path, manifest)
    ensemble = open_graphs(path, manifest.ensemble, device)
    script, expected = load_recording(path / RECORDING)
    errors = worst_errors(play(ensemble, [script])[0], expected)
    if errors.max() > TOLERANCE:
        raise InputError(
            f"{path}: on {ensemble.provider}, {manifest.ensemble.members[errors.argmax()].name} misses the "
            f"scores recorded at export by {errors.max():.2g}. Try another --device, or export again."
        )
    check_unchanged(path, manifest)
    return Bundle(path, manifest, ensemble)


def open_graphs(bundle: Path, spec: EnsembleSpec, device: str) -> Ensemble:
    folders = [member_folder(bundle, index) for index in range(len(spec.members))]
    threads = threads_per_member(len(folders))
    with ThreadPoolExecutor(usable_cores()) as pool:
        runtimes = list(
            pool.map(
                lambda member, folder: OnnxRuntime(member, folder, device, threads), spec.members, folders
            )
        )
    shared = cache(Tokenizer)  # snapshots of one run have the same one
    return Ensemble(spec, runtimes, [shared(read_text(folder / TOKENIZER)) for folder in folders])
