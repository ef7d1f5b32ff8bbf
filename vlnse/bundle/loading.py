"""Opening a bundle: nothing is served from one that is damaged or that misbehaves on this device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from pathlib import Path

from vlnse.base.device_names import demands_gpu
from vlnse.base.errors import InputError
from vlnse.base.files import parse, read_text
from vlnse.base.machine import member_threads, usable_cores
from vlnse.base.precisions import Precision
from vlnse.bundle.manifest import (
    SELF_CHECK,
    TOKENIZER,
    Manifest,
    check_unchanged,
    member_folder,
    read_manifest,
    verify_files,
)
from vlnse.bundle.self_check import TOLERANCE, load_self_check, step_errors
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.runtimes.choice import onnx_ensemble
from vlnse.runtimes.onnx_backend import ENCODE_GRAPH, STEP_GRAPH, open_session
from vlnse.world.text import Tokenizer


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
    ensemble = open_graphs(path, manifest.spec, device_for(manifest.precision, device))
    script, expected = load_self_check(path / SELF_CHECK)
    errors = step_errors(ensemble, [script], [expected], states_too=manifest.precision == "fp32")
    if errors.max() > _tolerance(manifest):
        raise InputError(
            f"{path}: on {ensemble.provider}, {manifest.spec.members[errors.argmax()].name} misses the "
            f"scores recorded at export by {errors.max():.2g}. Try another --device, or export again."
        )
    check_unchanged(path, manifest)
    return Bundle(path, manifest, ensemble)


def device_for(precision: Precision, device: str) -> str:
    if precision == "int8" and demands_gpu(device):
        raise InputError("An int8 bundle runs only on a CPU. For a GPU, export in fp32 or fp16.")
    return "cpu" if precision == "int8" else device


def open_graphs(bundle: Path, spec: EnsembleSpec, device: str, on_device: bool = False) -> Ensemble:
    folders = [member_folder(bundle, index) for index in range(len(spec.members))]
    with ThreadPoolExecutor(usable_cores()) as pool:
        encoders, steppers = (
            list(
                pool.map(
                    open_session,
                    [each / graph for each in folders],
                    repeat(device),
                    member_threads(len(folders)),
                )
            )
            for graph in (ENCODE_GRAPH, STEP_GRAPH)
        )
    shared = cache(Tokenizer)  # snapshots of one run have the same one
    tokenizers = [shared(read_text(folder / TOKENIZER)) for folder in folders]
    return onnx_ensemble(spec, encoders, steppers, tokenizers, on_device)


def _tolerance(manifest: Manifest) -> float:
    """The recorded scores are torch's. Other hardware rounds int8 and fp16 otherwise, but no worse."""
    if manifest.precision == "fp32":
        return TOLERANCE
    return max(TOLERANCE, 3 * parse(float, manifest.provenance.get("largest_error"), f"Bundle {manifest.id}"))
