"""The `vlnse-server` command."""

import json
import os
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context, Option

from vlnse.base.device_names import demands_gpu
from vlnse.base.errors import InputError
from vlnse.base.machine import limit_cores, limit_heaps
from vlnse.base.precisions import Precision
from vlnse.base.terminal import Version, new_app, run
from vlnse.cli.options import Device, MinAgreement
from vlnse.protocol.limits import Limits
from vlnse_server.ports import Ports
from vlnse_server.workers.shares import VARIABLE, Share, gpus_for

if TYPE_CHECKING:
    from vlnse.protocol.sources import Source
    from vlnse_server.bundles import BundleFolder

app = new_app()


@app.command(context_settings={"auto_envvar_prefix": "VLNSE"})
def serve(
    context: Context,
    bundle: Annotated[
        list[Path] | None, Option(help="A folder from vlnse-export. SIGHUP loads it again.")
    ] = None,
    bundles: Annotated[
        list[Path] | None, Option(help="In its place, a folder. Each NAME.bundle in it is served as NAME.")
    ] = None,
    ensemble: Annotated[
        list[Path] | None, Option(help="In its place, an ensemble file, run by torch.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="For --ensemble; fp16 needs a GPU.  [default: fp32]")
    ] = None,
    min_agreement: MinAgreement = 0.99,
    host: Annotated[str, Option(help="Beyond loopback, it needs TLS and authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 50051,
    metrics_port: Annotated[int | None, Option(min=0, max=65535, help="For /metrics and /ready.")] = None,
    metrics_host: Annotated[str, Option(help="Where those listen. They ask for no token.")] = "127.0.0.1",
    device: Device = "auto",
    workers: Annotated[
        int, Option(min=1, max=256, help="Processes, which divide the cores, memory and GPUs.")
    ] = 1,
    threads: Annotated[
        int | None, Option(min=1, help="Cores for the whole server to compute on. By default, all.")
    ] = None,
    share_weights: Annotated[
        bool, Option(help="Workers on a CPU map one copy of the weights, from TMPDIR.")
    ] = True,
    record: Annotated[
        str | None, Option(metavar="PATH", help="Keep every episode in this folder, for vlnse replay.")
    ] = None,
    record_mb: Annotated[int, Option(min=1, help="That folder's limit. The oldest go first.")] = 1024,
    record_pictures: Annotated[
        bool, Option("--record-pictures", help="Keep pictures, and not only their features.")
    ] = False,
    tls_cert: Annotated[Path | None, Option(help="The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its key, as PEM.")] = None,
    client_ca: Annotated[Path | None, Option(help="Require client certificates from this CA.")] = None,
    token_file: Annotated[
        Path | None, Option(help="Bearer tokens, one a line, with any names and limits; or set VLNSE_TOKEN.")
    ] = None,
    insecure: Annotated[
        bool,
        # VLNSE_INSECURE is the client's, and allows far less. It must not open a server in the same shell.
        Option(
            "--insecure",
            envvar="VLNSE_SERVER_INSECURE",
            allow_from_autoenv=False,
            help="Listen beyond loopback without TLS or authentication.",
        ),
    ] = False,
    memory_mb: Annotated[
        int | None, Option(min=1, help="For the whole server. By default, 90% of the container's limit.")
    ] = None,
    max_episodes: Annotated[int, Option(min=1, help="Open at once.")] = Limits.max_episodes,
    max_queue: Annotated[int, Option(min=1, help="Episodes waiting to start.")] = Limits.max_queue,
    max_queue_seconds: Annotated[
        float, Option(min=0.001, help="Refuse a start that would wait longer.")
    ] = Limits.max_queue_seconds,
    max_candidates: Annotated[int, Option(min=1, help="In a step.")] = Limits.max_candidates,
    max_message_bytes: Annotated[
        int | None, Option(min=1024, max=2**30, help="In a request. By default 4 MiB, or 32 with an encoder.")
    ] = None,
    max_picture_pixels: Annotated[
        int, Option(min=1, max=80_000_000, help="Width times height, for each picture.")
    ] = Limits.max_picture_pixels,
    idle_seconds: Annotated[
        float, Option(min=0.01, help="Drop a silent episode; its client replays it.")
    ] = Limits.idle_seconds,
    hang_seconds: Annotated[
        float, Option(min=0.2, help="Turn NOT_SERVING if no running work ends for this long.")
    ] = Limits.hang_seconds,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long open episodes may go on after SIGTERM.")
    ] = Limits.drain_seconds,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(help="warning leaves out the lines for episodes."),
    ] = "info",
    version: Version = False,
) -> None:
    """Serve a bundle, a folder of bundles, or an ensemble file, over gRPC.

    Each option can come from the environment instead: VLNSE_MEMORY_MB for --memory-mb, and so on.
    """
    # A worker runs this same command line, with its share of the machine in a variable.
    share = Share(**json.loads(os.environ.pop(VARIABLE))) if VARIABLE in os.environ else None
    if share:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # while it loads. Ctrl-C reaches the supervisor too
        if share.cpus:
            os.sched_setaffinity(0, share.cpus)
    if cores := share.cores if share else threads:
        limit_cores(cores)
    option, path = _what_to_serve(context, precision, bundle=bundle, bundles=bundles, ensemble=ensemble)
    if any(path.glob("*.bundle/encoder" if option == "bundles" else "encoder")):  # its requests are photos
        limit_heaps()
    early_reloads: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: early_reloads.append(number))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own lines are not JSON
    from vlnse.runtimes.shared_weights import remove_abandoned
    from vlnse_server.launch import launch
    from vlnse_server.logs import configure_logs
    from vlnse_server.recording import recording_into
    from vlnse_server.security import configure_security
    from vlnse_server.workers.supervisor import supervise

    configure_logs(log_level, **({"worker": share.index} if share else {}))
    # For a name, gRPC is content with any one of its addresses, and would miss a taken port.
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    security = configure_security(host, tls_cert, tls_key, client_ca, token_file, insecure)
    limits = Limits(
        memory_mb=memory_mb,
        max_episodes=max_episodes,
        max_queue=max_queue,
        max_queue_seconds=max_queue_seconds,
        max_candidates=max_candidates,
        max_message_bytes=max_message_bytes or Limits.max_message_bytes,
        max_picture_message_bytes=max_message_bytes or Limits.max_picture_message_bytes,
        max_picture_pixels=max_picture_pixels,
        idle_seconds=idle_seconds,
        hang_seconds=hang_seconds,
        drain_seconds=drain_seconds,
    )
    ports = Ports(host=host, port=port, metrics_host=metrics_host.strip("[]"), metrics_port=metrics_port)
    recording = recording_into(record, record_mb, record_pictures)
    if not share:
        remove_abandoned()
    if workers > 1 and not share:
        gpus = gpus_for(device)
        on_cpu = not (gpus or demands_gpu(device))
        shares_weights = share_weights and on_cpu and option != "ensemble"
        supervise(workers, gpus, shares_weights, ports, limits, bool(early_reloads))
    else:
        served = _sources(option, path, device, precision, min_agreement)
        launch(served, limits, ports, security, recording, share, early_reloads)


def _what_to_serve(
    context: Context, precision: Precision | None, **options: list[Path] | None
) -> tuple[str, Path]:
    """A flag wins over another's variable, such as the image's VLNSE_BUNDLE."""
    given = {name: paths for name, paths in options.items() if paths}
    sources = {name: context.get_parameter_source(name) for name in given}
    flags = {name: given[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    if len(given := flags or given) != 1:
        raise InputError("Give exactly one of --bundle, --bundles and --ensemble.")
    [(option, paths)] = given.items()
    if len(paths) > 1:
        raise InputError(
            f"--{option} was given {len(paths)} times. To serve several bundles, put them in one folder, and "
            "give that to --bundles."
        )
    if option != "ensemble" and precision:
        raise InputError("A bundle's precision is chosen at export. --precision goes with --ensemble.")
    if option == "ensemble" and not find_spec("torch"):
        raise InputError("--ensemble needs torch, which this install lacks. Export it, and give --bundle.")
    return option, paths[0]


def _sources(
    option: str, path: Path, device: str, precision: Precision | None, min_agreement: float
) -> "BundleFolder | dict[str, Source]":
    from vlnse.protocol.sources import BundleSource, Encoders
    from vlnse_server.bundles import SUFFIX, BundleFolder

    if option == "bundles":
        return BundleFolder(path, device, Encoders())
    if option == "bundle":
        return {path.absolute().name.removesuffix(SUFFIX): BundleSource(path, device)}
    from vlnse.protocol.torch_source import TorchSource
    from vlnse_server.logs import log

    return {path.stem: TorchSource(path, device, precision or "fp32", min_agreement, log)}


def main() -> None:
    run(app)
