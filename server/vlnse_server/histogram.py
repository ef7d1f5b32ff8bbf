"""A histogram for one writer. prometheus-client's own takes locks, and several cost a tenth of a step."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class HistogramCollector(Collector):
    def __init__(self, name: str, meaning: str, by_kind: Mapping[str, Histogram]) -> None:
        """The kind "" has no label."""
        self._name, self._meaning, self._by_kind = name, meaning, by_kind

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["kind"])
        for kind, histogram in self._by_kind.items():
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([kind] if kind else [], buckets, histogram.total)
        yield family
