"""Buildings to plan in, from their graphs and a file of view features. A bundle's own need neither."""

from collections.abc import Mapping
from pathlib import Path

from vlnse.base.errors import InputError, some_of
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.planning.routes import Building
from vlnse.world.features import features_for
from vlnse.world.graph import Graph


def read_buildings(
    spec: EnsembleSpec,
    graphs: Mapping[str, Graph],
    features_file: Path,
    name: str | None = None,
    drop_logits: bool = False,
) -> dict[str, Building]:
    if spec.parts and not spec.features.needs_depths:  # those get a refusal of their own
        raise InputError(f"The members read {some_of(spec.parts)}, and a building holds only view features.")
    features = features_for(spec.features, features_file, name=name, drop_logits=drop_logits)
    for graph in graphs.values():  # refuse a missing viewpoint now, and not in some later plan
        for viewpoint in graph.viewpoints:
            features.panorama(graph.scan, viewpoint)
    return {scan: Building(graphs[scan], features) for scan in sorted(graphs)}
