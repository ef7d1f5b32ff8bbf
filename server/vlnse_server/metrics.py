"""Prometheus metrics, and the HTTP port that serves them and /ready."""

from collections.abc import Callable, Iterable
from socket import AF_INET, AF_INET6
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from vlnse.base.errors import InputError
from vlnse.protocol.refusals import FAULTS, STATUS
from vlnse.recordings.writer import LOSSES
from vlnse_server.policy import KINDS

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
SIZES = (1, 2, 4, 8, 16, 32, 64)
SHARES = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"vlnse_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, bounds: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"vlnse_{name}", meaning, labels, registry=registry, buckets=bounds)

        def histograms(name: str, meaning: str, bounds: tuple[float, ...]) -> dict[str, Histogram]:
            family = histogram(name, meaning, bounds, "kind")
            return {kind: family.labels(kind) for kind in KINDS}

        def counter(name: str, meaning: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
            # Every series exists from the start, or rate() would miss its first event.
            family = Counter(f"vlnse_{name}", meaning, [label], registry=registry)
            return {value: family.labels(value) for value in values}

        self.ready = gauge("ready", "1 while health says SERVING.")
        self.workers = gauge("workers", "Serving processes that are ready.")
        worker_restarts(registry)  # only a supervisor counts any
        self.hung = gauge("hung", "1 while work is running and none ends.")
        self.sick = gauge("sick", "1 while the bundle fails its self-check.")
        self.bundle = gauge(
            "bundle_info", "The bundle that new episodes get.", "bundle", "provider", "precision"
        )
        self.loaded_bundles = gauge("loaded_bundles", "That one, and old ones with open episodes.")
        self.open_episodes = gauge("open_episodes", "Episodes admitted and not yet ended.")
        self.max_episodes = gauge("max_episodes", "The limit on open episodes, replays aside.")
        self.waiting_episodes = gauge("waiting_episodes", "Clients in line for a place.")
        self.episode_bytes = gauge("episode_memory_bytes", "What open episodes hold.")
        self.budget_bytes = gauge("episode_memory_budget_bytes", "What open episodes may hold.")
        self.request_bytes = gauge("request_memory_bytes", "What large requests hold until answered.")
        self.queue_depth = gauge("queue_depth", "Jobs waiting for a batch.", "kind")
        self.queue_wait = histograms("queue_wait_seconds", "Waiting for a batch.", SECONDS)
        self.batch_size = histograms("batch_size", "Episodes, pictures or views in a batch.", SIZES)
        self.start_seconds = histogram("start_seconds", "From admission to Started.", SECONDS)
        self.step_seconds = histogram("step_seconds", "From a Step to its Decision.", SECONDS)
        self.picture_step_seconds = histogram("picture_step_seconds", "The same, with pictures.", SECONDS)
        self.disagreement = histogram("member_disagreement", "Share of members outvoted in a step.", SHARES)
        self.episodes = counter("episodes", "Episodes started.", "kind", ("new", "replay"))
        self.reloads = counter("reloads", "Reloads.", "result", ("loaded", "unchanged", "failed"))
        self.recordings_lost = counter("recordings_lost", "Recordings that end early.", "cause", LOSSES)
        self.refused = {
            **counter("refusals", "Requests turned away.", "cause", sorted(set(STATUS) - set(FAULTS))),
            **counter("errors", "Requests that the server failed.", "cause", FAULTS),
        }


def worker_restarts(registry: CollectorRegistry) -> Counter:
    return Counter("vlnse_worker_restarts", "Workers that were replaced.", registry=registry)


def serve_http(host: str, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool]) -> WSGIServer:
    """/ready is for balancers that cannot speak gRPC's health protocol."""
    scrape = make_wsgi_app(registry)

    def application(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] != "/ready":
            return scrape(request, respond)  # type: ignore[no-any-return]
        status = "200 OK" if is_ready() else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    class Server(ThreadingWSGIServer):
        address_family = AF_INET6 if ":" in host else AF_INET
        request_queue_size = 128

        def handle_error(self, *_: object) -> None:
            """Health checkers hang up early."""

    class Handler(WSGIRequestHandler):
        timeout = 10

        def log_message(self, *_: object) -> None:
            """Scrapes are not news."""

    try:
        server = make_server(host, port, application, Server, Handler)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {host} port {port}: {error.strerror}. Choose another --metrics-port."
        ) from None
    Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server
