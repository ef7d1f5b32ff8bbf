"""Shows a simulated agent the objects that a file lists at its viewpoint."""

from collections import Counter
from functools import cached_property

import numpy as np

from vlnse.base.errors import InputError
from vlnse.base.files import key_of
from vlnse.world.feature_cache import probe_of
from vlnse.world.feature_files import LOGITS, VIT_WIDTH
from vlnse.world.feature_identity import FeatureIdentity, FeatureScale, magnitudes
from vlnse.world.object_files import ObjectFile
from vlnse.world.objects import GEOMETRY, HEADING, MAX_OBJECTS, geometry_fault
from vlnse.world.observation import Observation, Part
from vlnse.world.splits import Split


class ObjectFeatures:
    """A PartSource. `width` is what the members read. By default it is all but a ViT's class logits."""

    def __init__(self, file: ObjectFile, width: int | None = None):
        self.file, self._parts = file, dict[str, Part]()
        if (first := next(filter(None, map(file.read, sorted(file.keys))), None)) is None:
            raise InputError(f"{file.path} holds no objects. Download or compute it again.")
        self._stored = first.features.shape[1]
        self.width = width or (VIT_WIDTH if self._stored == VIT_WIDTH + LOGITS else self._stored)
        if self.width not in (self._stored, self._stored - LOGITS):
            raise InputError(
                f"{file.path} has objects' features that are {self._stored} wide, but the members need "
                f"{self.width}. Give --objects the file that they were trained on."
            )
        self.digest = key_of(file.digest, self.width)

    def __call__(self, scan: str, seen: Observation) -> Part:
        rows, ids = self._in_map_frame(f"{scan}_{seen.viewpoint}")
        rows = rows.copy()
        rows[:, HEADING] -= seen.heading
        return Part(rows, ids)

    @cached_property
    def identity(self) -> FeatureIdentity:
        """From each building's first viewpoint that has objects."""
        firsts: dict[str, str] = {}
        for key in sorted(self.file.keys):
            if (scan := key.rpartition("_")[0]) not in firsts and self._in_map_frame(key).ids:
                firsts[scan] = key
        samples = {key: self._in_map_frame(key).values[:, :-GEOMETRY] for key in firsts.values()}
        sizes = magnitudes(np.concatenate(list(samples.values())))
        return FeatureIdentity(
            width=self.width,
            probes={key: probe_of(rows.mean(0)) for key, rows in samples.items()},  # in any order of rows
            scale=FeatureScale(typical=float(np.median(sizes[sizes > 0])), largest=sizes.max())
            if sizes.any()
            else None,
        )

    def require(self, split: Split) -> None:
        """Refuse now what an agent would meet in the middle of a run, or would never be able to name."""
        shown = {
            scan: {each for name in graph.viewpoints for each in self._in_map_frame(f"{scan}_{name}").ids}
            for scan, graph in split.graphs.items()
        }
        sought = {(episode.scan, episode.target) for episode in split.episodes if episode.seeks_object}
        if empty := sorted(scan for scan, _ in sought if not shown[scan]):
            raise InputError(
                f"{self.file.path} has no object in building {empty[0]} of split {split.name}. Check that it "
                "is the whole file for these buildings."
            )
        # Published files leave out the smallest boxes, so some targets may be missing.
        if sought and split.has_goals and not any(target in shown[scan] for scan, target in sought):
            scan, target = min(sought)
            raise InputError(
                f"{self.file.path} has none of the objects that split {split.name} asks for, such as "
                f"{target} in building {scan}. Its ids there look like {min(shown[scan])!r}."
            )

    def _in_map_frame(self, key: str) -> Part:
        if key not in self._parts:
            self._parts[key] = self._read(key)
        return self._parts[key]

    def _read(self, key: str) -> Part:
        if (stored := self.file.read(key)) is None:
            return Part(np.zeros((0, self.width + GEOMETRY), np.float32), [])
        ids, features, directions, sizes = stored
        source = f"{self.file.path}, at {key}"
        if features.shape[1] != self._stored:
            raise InputError(
                f"{source}: features are {features.shape[1]} wide, and elsewhere {self._stored}."
            )
        if len(ids) > MAX_OBJECTS:
            raise InputError(f"{source}: there are {len(ids)} objects, and the limit is {MAX_OBJECTS}.")
        if len(set(ids)) < len(ids):
            [(repeated, _)] = Counter(ids).most_common(1)
            raise InputError(f"{source}: the id {repeated!r} is repeated. Give each object its own.")
        rows = np.hstack([features[:, : self.width], directions, sizes], dtype=np.float32)
        if not np.isfinite(rows).all():
            raise InputError(f"{source}: an object holds NaN or infinity. Download or compute it again.")
        if fault := geometry_fault(rows):
            raise InputError(f"{source}: object {ids[fault[0]]} {fault[1]}.")
        return Part(rows, ids)
