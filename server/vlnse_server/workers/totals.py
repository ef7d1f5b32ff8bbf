"""Several workers' metrics as those of one server."""

from collections.abc import Iterable
from operator import add
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Metric

# For each family: its name, meaning and type, and its samples' names, labels and values.
Snapshot: TypeAlias = list[tuple[str, str, str, list[tuple[str, dict[str, str], float]]]]

# Others are summed.
_LARGEST = {"vlnse_ready", "vlnse_hung", "vlnse_sick", "vlnse_bundle_info", "vlnse_loaded_bundles"}


def snapshot(registry: CollectorRegistry) -> Snapshot:
    return [
        (
            family.name,
            family.documentation,
            family.type,
            [(each.name, each.labels, each.value) for each in family.samples],
        )
        for family in registry.collect()
    ]


def lasting(own: Snapshot) -> Snapshot:
    """What still counts of a worker that has gone. A total that fell would read as a restart."""
    return [family for family in own if family[2] in ("counter", "histogram")]


def total(snapshots: Iterable[Snapshot]) -> Snapshot:
    families: dict[tuple[str, str, str], dict[tuple[str, Any], float]] = {}
    for name, meaning, kind, samples in (family for own in snapshots for family in own):
        values = families.setdefault((name, meaning, kind), {})
        for sample, labels, value in samples:
            is_time = sample.endswith(("_created", "_start_time_seconds"))
            combine: Any = min if is_time else max if name in _LARGEST else add
            key = sample, tuple(labels.items())
            values[key] = combine(values[key], value) if key in values else value
    return [
        (*family, [(sample, dict(labels), value) for (sample, labels), value in values.items()])
        for family, values in families.items()
    ]


def as_metrics(own: Snapshot) -> Iterable[Metric]:
    for name, meaning, kind, samples in own:
        family = Metric(name, meaning, kind)
        for sample in samples:
            family.add_sample(*sample)
        yield family
