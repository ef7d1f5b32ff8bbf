"""View features: 36 vectors for each viewpoint."""

from collections.abc import Mapping
from copy import copy
from functools import cache
from pathlib import Path
from typing import Protocol

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import key_of
from vlnse.base.terminal import note
from vlnse.world.annotations import NEEDS_HABITAT
from vlnse.world.feature_cache import Index, cached_features
from vlnse.world.feature_files import LOGITS, VIT_WIDTH, read_header, write_tsv
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.object_features import ObjectFeatures
from vlnse.world.object_files import open_object_file
from vlnse.world.objects import OBJECTS
from vlnse.world.observation import Observation, Part
from vlnse.world.splits import Split

__all__ = [
    "LOGITS",
    "PartSource",
    "ViewFeatures",
    "check_features",
    "check_scale",
    "check_told_apart",
    "features_for",
    "open_features",
    "write_tsv",
]

_PUBLISHED_NAMES = {  # by the file's stem
    "resnet-152-places365": "places365",
    "resnet-152-imagenet": "imagenet",
    "pth_vit_base_patch16_224_imagenet": "vit-b16-imagenet",
    "pth_vit_base_patch16_224_imagenet_r2r.e2e.ft.22k": "vit-b16-e2e",
    "pth_vit_base_patch32_224_clip": "clip-b32",
    "clip_vit-b16_mp3d_original": "clip-b16",
    "clip_vit-h14_mp3d_original": "clip-h14",
    "internvit_6b_fov60_mp3d": "internvit-6b",
}
_TWINS = ("vit-b16-imagenet", "vit-b16-e2e")  # of one width and scale, and each has a published HAMT

_note_once = cache(note)


class PartSource(Protocol):
    """Gives a simulated agent one optional part of its observations."""

    digest: str  # of all that it gives, so that a search or a run never resumes with other values

    def __call__(self, scan: str, seen: Observation) -> Part:
        """`seen` is the rest of the observation. The part may depend on its viewpoint and pose alone."""


class ViewFeatures:
    def __init__(self, path: Path, index: Index, views: Floats, identity: FeatureIdentity) -> None:
        self.path = path
        self.identity = identity
        self.width = identity.width
        self.digest = self._views_digest = index.digest  # of the content, whatever the file's format
        self._rows = {key: row for row, key in enumerate(index.keys)}
        self._views = views  # (viewpoints, 36, D)
        self._fresh: Mapping[str, Floats] = {}
        self.parts: Mapping[str, PartSource] = {}
        self.objects: ObjectFeatures | None = None  # it is among the parts too

    def __len__(self) -> int:
        return len(self._rows)

    def panorama(self, scan: str, viewpoint: str) -> Floats:
        """(36, D), read-only."""
        if (key := f"{scan}_{viewpoint}") in self._fresh:
            return self._fresh[key]
        try:
            views: Floats = self._views[self._rows[key]]
        except KeyError:
            raise InputError(f"{self.path} has no features for viewpoint {viewpoint} of {scan}.") from None
        return views

    def at_width(self, width: int) -> "ViewFeatures":
        """For members that were not known when the file was opened, and that may not read its logits."""
        if width == self.width:
            return self
        features = open_features(self.path, name=self.identity.name, width=width).with_parts(**self.parts)
        return features.with_objects(self.objects) if self.objects else features

    def with_objects(self, objects: ObjectFeatures) -> "ViewFeatures":
        features = self.with_parts(**{**self.parts, OBJECTS: objects})
        features.objects = objects
        features.identity = self.identity.model_copy(update={"objects": objects.identity})
        return features

    def with_object_file(self, path: Path | None, width: int | None = None) -> "ViewFeatures":
        """The objects at `path`, or else its own, as members read them whose features are `width` wide."""
        if path:
            return self.with_objects(ObjectFeatures(open_object_file(path), width))
        if self.objects and width not in (None, self.objects.width):
            return self.with_objects(ObjectFeatures(self.objects.file, width))
        return self

    def with_parts(self, **sources: PartSource) -> "ViewFeatures":
        """The same views, with which the simulator also shows these parts, in place of any earlier ones."""
        features, digests = copy(self), sorted((name, each.digest) for name, each in sources.items())
        features.parts = sources
        features.digest = key_of(self._views_digest, digests) if sources else self._views_digest
        return features

    def with_views(self, fresh: Mapping[str, Floats]) -> "ViewFeatures":
        """The same, but for these (36, D) panoramas, by "<scan>_<viewpoint>"."""
        features = copy(self)
        features._fresh, features.digest = fresh, key_of(self.digest, sorted(fresh))
        return features

    def require(self, split: Split) -> None:
        """Refuse now, not an hour into a run, if an agent could reach a viewpoint without features."""
        needed = [(scan, viewpoint) for scan in split.scans for viewpoint in split.graphs[scan].viewpoints]
        if missing := [pair for pair in needed if "_".join(pair) not in self._rows]:
            scan, viewpoint = missing[0]
            named = [key[len(scan) + 1 :] for key in self._rows if key.startswith(f"{scan}_")]
            if not named:
                cause = "It has nothing of that building: check that it is the whole file for these buildings"
            elif alike := [name for name in named if name.casefold().startswith(viewpoint.casefold())]:
                cause = f"It has {alike[0]}: viewpoints must be named exactly as in the graph"
            else:
                cause = "Add the missing ones with `vlnse features`, or get the whole file"
            raise InputError(
                f"{self.path} has no features for {len(missing):,} of the {len(needed):,} viewpoints of "
                f"split {split.name}, such as {viewpoint} in building {scan}. {cause}."
            )
        if self.objects:
            self.objects.require(split)


def open_features(
    path: Path, *, name: str | None = None, width: int | None = None, drop_logits: bool = False
) -> ViewFeatures:
    """Open a TSV or HDF5 file. `width` is what the members need, and `name` declares the origin."""
    header = read_header(path)
    kept = _kept_width(path, header.width, width, drop_logits)
    index, views = cached_features(path, kept)
    identity = FeatureIdentity(
        width=kept,
        name=name or header.name or _PUBLISHED_NAMES.get(path.stem.casefold()),
        probes=index.probes,
        encoder=header.encoder,
        scale=index.scale,
    )
    return ViewFeatures(path, index, views, identity)


def features_for(
    wanted: FeatureIdentity,
    source: Path | ViewFeatures,
    *splits: Split,
    name: str | None = None,
    drop_logits: bool = False,
    objects: Path | None = None,
) -> ViewFeatures:
    """Open a file as the members that take `wanted` read it, and check that it serves them on `splits`."""
    if wanted.needs_depths:
        raise InputError(NEEDS_HABITAT)
    if isinstance(source, ViewFeatures):
        features = source.at_width(wanted.width)
    else:
        features = open_features(source, name=name, width=wanted.width, drop_logits=drop_logits)
    if wanted.objects:
        features = features.with_object_file(objects, wanted.objects.width)
    elif objects or any(split.seeks_objects for split in splits):
        _note_once("These members read no objects, and name none. On REVERIE their RGS is therefore 0.")
    check_features(wanted, features, *splits)
    return features


def check_features(wanted: FeatureIdentity, features: ViewFeatures, *splits: Split) -> None:
    """Find out before a run, not an hour into it."""
    if wanted.objects:
        _check_objects(wanted.objects, features)
    if reason := wanted.conflict(features.identity):
        raise InputError(
            f"The members' view features are not those of --features: {reason}. Give the features that the "
            'members were trained on, or correct "features" in the ensemble file.'
        )
    check_told_apart("the members", wanted, features.identity)
    check_scale(wanted, features)
    if wanted.name and not (wanted.probes or wanted.encoder or features.identity.name):
        _note_once(
            f"Assumed that {features.path.name} holds the members' {wanted.name} features. It does not say."
        )
    for split in splits:
        features.require(split)


def _check_objects(wanted: FeatureIdentity, features: ViewFeatures) -> None:
    if features.objects is None:
        raise InputError(
            "The members also read the objects in view, as on REVERIE. Give their features with --objects."
        )
    offered = features.objects.identity
    if reason := wanted.conflict(offered) or wanted.scale_conflict(offered):
        raise InputError(
            f"The members' object features are not those of {features.objects.file.path}: {reason}. Give "
            "--objects the file that they were trained on."
        )


def check_told_apart(who: str, wanted: FeatureIdentity, offered: FeatureIdentity) -> None:
    """Refuse one of two published files that are alike, for members that might have read the other."""
    if (offered.name or "").casefold() in _TWINS and not (wanted.name or wanted.probes or wanted.encoder):
        raise InputError(
            f"Nothing says whether {who} read {' or '.join(_TWINS)} features, and the wrong ones give "
            'confident nonsense. Name them with "features" in the ensemble file, and export any bundle '
            f"again. HAMT's vitbase-finetune reads {_TWINS[0]}, and vitbase-finetune-e2e reads {_TWINS[1]}."
        )


def check_scale(wanted: FeatureIdentity, features: ViewFeatures) -> None:
    if reason := wanted.scale_conflict(features.identity):
        raise InputError(
            f"{features.path} is not on the scale of the members' view features: {reason}. Compute the "
            "features as for training, with the same scaling of the pictures and no other normalisation."
        )


def _kept_width(path: Path, stored: int, needed: int | None, drop_logits: bool) -> int:
    if drop_logits and stored <= LOGITS:
        raise InputError(
            f"{path} has {stored} values a view, too few to end in {LOGITS:,} logits. Omit --drop-logits."
        )
    kept = stored - LOGITS if drop_logits or needed == stored - LOGITS else stored
    if needed is not None and kept != needed:
        raise InputError(
            f"{path} has features that are {kept} wide, but the members need {needed}. "
            "Give the features that they were trained on."
        )
    if kept < stored:
        note(f"{path.name}: using each view's first {kept} values, without the {LOGITS:,} logits after them.")
    elif needed is None and stored == VIT_WIDTH + LOGITS:
        note(f"{path.name}: using all {stored} values. If the last {LOGITS:,} are logits, add --drop-logits.")
    return kept
