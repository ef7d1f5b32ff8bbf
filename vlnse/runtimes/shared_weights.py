"""One copy of the weights in memory for several processes.

ONNX Runtime repacks a graph's weights for the CPU, into memory of its own. It can also save the repacked
weights, and then maps that file in place of repacking. Processes that map one file share its pages.
"""

import fcntl
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.files import key_of
from vlnse.base.machine import return_freed_memory
from vlnse.runtimes.ort import CPU, onnxruntime

CACHED_BYTES = 8_000_000  # of weights. Fewer stay in the cache, so convolutions would gain nothing

_PREFIX = "vlnse-weights-"

_folder: Path | None = None


@contextmanager
def weights_folder() -> Iterator[Path]:
    """A new one in TMPDIR. It is locked before anything is put in, and a crash frees the lock."""
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        except OSError:
            raise InputError(
                "Workers share the weights through a temporary folder, and none can be made. Point TMPDIR "
                "at a folder that this user may write to, or pass --no-share-weights."
            ) from None
        yield folder


def remove_abandoned() -> None:
    """The folders that this user's crashed servers have left."""
    with suppress(OSError):  # there may be no TMPDIR at all
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{'[a-z0-9_]' * 8}"):
            with suppress(OSError), ExitStack() as locks:
                if folder.lstat().st_uid == os.getuid() and (used := list(folder.glob("*.use"))):
                    for path in (folder, *used):
                        locks.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    shutil.rmtree(folder)


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def share_weights(folder: Path) -> None:
    """For entry points, before they load anything. Processes share if they name the same folder."""
    global _folder
    _folder = folder


def open_on_cpu(graph: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    if _folder is None:
        return _open(graph, options)
    files = map(Path.stat, sorted(graph.parent.glob(f"{graph.stem}.*")))
    own = _folder / key_of([(each.st_dev, each.st_ino, each.st_mtime_ns, each.st_size) for each in files])
    in_use = own.with_suffix(".use").open("w")
    try:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        with own.with_suffix(".make").open("w") as making:
            fcntl.flock(making, fcntl.LOCK_EX)
            if not own.exists():
                _repack(graph, options, own)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it has been
        session = _open(own / graph.name, options)
    except BaseException:
        in_use.close()
        raise
    weakref.finalize(session, in_use.close)
    return session


def remove_unused(folder: Path) -> None:
    for path in folder.glob("*.use"):
        with suppress(BlockingIOError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            for each in (path.with_suffix(""), path.with_suffix(".draft")):
                shutil.rmtree(each, ignore_errors=True)


def _repack(graph: Path, options: onnxruntime.SessionOptions, out: Path) -> None:
    needed = 2 * sum(each.stat().st_size for each in graph.parent.glob(f"{graph.stem}.*"))
    if shutil.disk_usage(out.parent).free < needed:
        raise InputError(
            f"{out.parent.parent} has no room for the weights that the workers share, which take twice the "
            "bundle's size. Point TMPDIR at another folder, or pass --no-share-weights."
        )
    (draft := out.with_suffix(".draft")).mkdir(exist_ok=True)
    options.optimized_model_filepath = str(draft / graph.name)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    _open(graph, options)
    options.optimized_model_filepath = ""
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "0")
    draft.rename(out)


def _open(graph: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    model, matrices = None, graph.with_suffix(".weights")
    if platform.machine() == "x86_64" and matrices.exists() and matrices.stat().st_size > CACHED_BYTES:
        from vlnse.runtimes.convolutions import with_convolutions  # onnx is slow to import

        model = with_convolutions(graph)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(graph.parent)
    )
    session = onnxruntime.InferenceSession(model or str(graph), options, providers=[CPU])
    session._model_bytes = None  # or it would keep a second copy of the embeddings
    if model:
        del model
        return_freed_memory()  # convolutions' weights are copied once on their way in
    return session
