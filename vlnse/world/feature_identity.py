"""Where view features came from. Features of another origin give confident nonsense, not an error."""

from typing import Any

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from vlnse.base.arrays import Floats
from vlnse.base.files import Record
from vlnse.world.observation import VIEWS

# A view's magnitude is the root mean square of its features. Lighting and scenery change it by a small
# factor. A missing division by 255, or features of another kind, change it by far more.
_VIEW_TOLERANCE = 10  # one view may be this many times the largest that the members were trained on
_FILE_TOLERANCE = 8  # a file's typical panorama may be this many times the members', either way
_ESTIMATE_TOLERANCE = 3  # and this many times more, where the members' scale is only estimated
# For members that record nothing. ResNet-152's pooled features have a magnitude of about 1.
_PUBLISHED_CEILINGS = {"places365": 30.0, "imagenet": 30.0}
_ANY_CEILING = 1e4


def magnitudes(views: Floats) -> Floats:
    """(N, D) features give the (N,) root mean squares."""
    # An overflow gives infinity, which is rightly too large.
    sizes: Floats = np.sqrt(np.einsum("nd,nd->n", views, views) / views.shape[1])
    return sizes


def _differ(ours: list[float], theirs: list[float]) -> bool:
    return bool(np.linalg.norm(np.subtract(ours, theirs)) > 0.01 * np.linalg.norm(ours))


class FeatureScale(Record):
    """Magnitudes in a feature file."""

    typical: float  # the median of the panoramas that are not blank
    largest: float  # of any one view


class FeatureIdentity(Record):
    width: int
    # Declared by a user or a file, such as "places365". None where nobody has said.
    name: str | None = None
    # A few numbers computed from the features of sampled viewpoints, by "<scan>_<viewpoint>".
    # Unlike a checksum, they survive a change of file format or precision, and taking a subset.
    probes: dict[str, list[float]] = {}
    # The picture encoder and its preprocessing, where `vlnse features` made the file.
    encoder: dict[str, Any] | None = None
    # None for the authors' checkpoints, and for snapshots and bundles of format version 1.
    scale: FeatureScale | None = None
    objects: "FeatureIdentity | None" = None  # the objects' own features, for members that read those too
    needs_depths: bool = False  # for members that find their own waypoints, and so walk on no graph

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Without those two, it is stored as 0.2.0 reads it."""
        return {
            key: value for key, value in dump(self).items() if value or key not in ("objects", "needs_depths")
        }

    def scale_fault(self, features: Floats) -> str | None:
        """Why one step's finite (N, D) features are too large to be of this kind.

        Small values are never a fault in one step, since a dark or blank view may give them.
        """
        return self._too_large(float(magnitudes(features).max(initial=0)))

    def scale_conflict(self, other: "FeatureIdentity") -> str | None:
        """Why a whole file of features, `other`, is too large or too small to be of this kind."""
        if other.scale is None:
            return None
        if typical := self._typical:
            tolerance = _FILE_TOLERANCE * (1 if self.scale else _ESTIMATE_TOLERANCE)
            if not 1 / tolerance <= other.scale.typical / typical <= tolerance:
                return (
                    f"its values are about {other.scale.typical:.3g} in size (root mean "
                    f"square), and the members were trained on about {typical:.3g}"
                )
        return self._too_large(other.scale.largest)

    def _too_large(self, magnitude: float) -> str | None:
        if self.scale:
            ceiling = _VIEW_TOLERANCE * self.scale.largest
        elif self._typical:
            ceiling = _VIEW_TOLERANCE * _ESTIMATE_TOLERANCE * self._typical
        else:
            ceiling = _PUBLISHED_CEILINGS.get((self.name or "").casefold(), _ANY_CEILING)
        if magnitude <= ceiling:
            return None
        usual = f"were trained on about {self._typical:.3g} and " if self._typical else ""
        return (
            f"a view's values are about {magnitude:.3g} in size (root mean square), "
            f"and the members {usual}take at most {ceiling:.3g}"
        )

    @property
    def _typical(self) -> float:
        """A typical panorama's magnitude, or 0 if nothing tells."""
        if self.scale:
            return self.scale.typical
        # A probe sums a panorama's values under random signs, so its square estimates their sum of squares.
        squares = [np.mean(np.square(probe)) for probe in self.probes.values() if any(probe)]
        return float(np.sqrt(np.median(squares) / (VIEWS * self.width))) if squares else 0.0

    def conflict(self, other: "FeatureIdentity") -> str | None:
        """Why the two cannot be the same features, judged on the firmest evidence that both have."""
        if self.width != other.width:
            return f"they are {self.width} and {other.width} wide"
        if self.objects and other.objects and (reason := self.objects.conflict(other.objects)):
            return f"of the objects, {reason}"
        # "source" is only where the weights were found. Their checksum is in the record too.
        ours, theirs = ((each.encoder or {}) | {"source": None} for each in (self, other))
        if ours == theirs and "weights_sha256" in ours:  # the probes would only compare the pictures
            return None
        shared = sorted(self.probes.keys() & other.probes.keys())
        if shared := [key for key in shared if any(self.probes[key]) or any(other.probes[key])]:
            # Another encoder changes every viewpoint. A few change when they are photographed again.
            differing = [key for key in shared if _differ(self.probes[key], other.probes[key])]
            is_same = 2 * len(differing) < len(shared)
            return None if is_same else f"their values differ at viewpoint {differing[0]}"
        if self.encoder and other.encoder:
            return None if ours == theirs else "they come from different picture encoders"
        if self.name and other.name and self.name.casefold() != other.name.casefold():
            return f"they are {self.name!r} and {other.name!r}"
        return None
