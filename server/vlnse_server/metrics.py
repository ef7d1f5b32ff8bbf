"""Prometheus metrics, and the HTTP port that serves them and /ready."""

from collections.abc import Callable, Iterable, Mapping
from socket import AF_INET, AF_INET6
from threading import Thread
from typing import TYPE_CHECKING, NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from vlnse.base.errors import InputError
from vlnse.protocol.refusals import FAULTS, STATUS
from vlnse.recordings.writer import LOSSES
from vlnse_server.scheduler import KINDS

if TYPE_CHECKING:
    from vlnse_server.served import ServedBundle

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
SIZES = (1, 2, 4, 8, 16, 32, 64)
SHARES = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)


class ModelMetrics(NamedTuple):
    episodes: dict[str, Counter]  # by kind
    start_seconds: Histogram
    step_seconds: Histogram
    picture_step_seconds: Histogram
    disagreement: Histogram
    plan_seconds: Histogram


class Metrics:
    def __init__(self, by_model: bool) -> None:
        """Only `by_model` have a model's own series a label for it."""
        self._model = model = ("model",) * by_model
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
        self.sick = gauge("sick", "1 while a bundle fails its self-check.")
        self._bundles = gauge(
            "bundle_info", "The bundles that new episodes get.", *model, "bundle", "provider", "precision"
        )
        self.loaded_bundles = gauge("loaded_bundles", "Those, and old ones with open episodes.")
        self.open_episodes = gauge("open_episodes", "Episodes admitted and not yet ended.")
        self.max_episodes = gauge("max_episodes", "The limit on open episodes, replays aside.")
        self.waiting_episodes = gauge("waiting_episodes", "Clients in line for a place.")
        self.episode_bytes = gauge("episode_memory_bytes", "What open episodes hold.")
        self.budget_bytes = gauge("episode_memory_budget_bytes", "What open episodes may hold.")
        self.request_bytes = gauge("request_memory_bytes", "What large requests hold until answered.")
        self.queue_depth = gauge("queue_depth", "Jobs waiting for a batch.", "kind")
        self.queue_wait = histograms("queue_wait_seconds", "Waiting for a batch.", SECONDS)
        self.batch_size = histograms("batch_size", "Episodes, pictures or views in a batch.", SIZES)
        self._histograms = (
            histogram("start_seconds", "From admission to Started.", SECONDS, *model),
            histogram("step_seconds", "From a Step to its Decision.", SECONDS, *model),
            histogram("picture_step_seconds", "The same, with pictures.", SECONDS, *model),
            histogram("member_disagreement", "Share of members outvoted in a step.", SHARES, *model),
            histogram("plan_seconds", "From admission to Planned.", SECONDS, *model),
        )
        self._episodes = Counter("vlnse_episodes", "Episodes started.", [*model, "kind"], registry=registry)
        results = ("loaded", "unchanged", "retired", "failed")
        self.reloads = counter("reloads", "What reloads did with each model.", "result", results)
        self.recordings_lost = counter("recordings_lost", "Recordings that end early.", "cause", LOSSES)
        self.refused = {
            **counter("refusals", "Requests turned away.", "cause", sorted(set(STATUS) - set(FAULTS))),
            **counter("errors", "Requests that the server failed.", "cause", FAULTS),
        }

    def of(self, model: str) -> ModelMetrics:
        label = [model] * len(self._model)
        episodes = {
            kind: self._episodes.labels(*label, kind) for kind in ("new", "replay", "plan", "understand")
        }
        return ModelMetrics(episodes, *(each.labels(model) if label else each for each in self._histograms))

    def publish_bundles(self, bundles: Iterable["ServedBundle"]) -> None:
        self._bundles.clear()
        for each in bundles:
            label = [each.model] * len(self._model)
            self._bundles.labels(*label, each.id, each.loaded.provider, each.loaded.precision).set(1)

    def count_open_episodes(self, label: str, counts: Callable[[], Mapping[str, int]]) -> None:
        """Models and clients come and go, so their series are made at each scrape."""

        class OpenEpisodes(Collector):
            def collect(self) -> Iterable[GaugeMetricFamily]:
                family = GaugeMetricFamily(f"vlnse_{label}_episodes", "Its open episodes.", labels=[label])
                for name, count in counts().items():
                    family.add_metric([name], count)
                yield family

        self.registry.register(OpenEpisodes())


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
