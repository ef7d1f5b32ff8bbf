"""Where view features came from. Features of another origin give confident nonsense, not an error."""

from typing import Any

import numpy as np

from vlnse.base.files import Record


class FeatureIdentity(Record):
    width: int
    # Declared by a user or a file, such as "places365". None where nobody has said.
    name: str | None = None
    # A few numbers computed from the features of sampled viewpoints, by "<scan>_<viewpoint>".
    # Unlike a checksum, they survive a change of file format or precision, and taking a subset.
    probes: dict[str, list[float]] = {}
    # The picture encoder and its preprocessing, where `vlnse features` made the file.
    encoder: dict[str, Any] | None = None

    def conflict(self, other: "FeatureIdentity") -> str | None:
        """Why the two cannot be the same features, judged on the firmest evidence that both have."""
        if self.width != other.width:
            return f"they are {self.width} and {other.width} wide"
        if shared := sorted(self.probes.keys() & other.probes.keys()):
            for key in shared:
                ours, theirs = np.array(self.probes[key]), np.array(other.probes[key])
                if np.linalg.norm(ours - theirs) > 0.01 * np.linalg.norm(ours):
                    return f"their values differ at viewpoint {key}"
            return None
        if self.encoder and other.encoder:
            # "source" is only where the weights were found. Their checksum is in the record too.
            same = self.encoder | {"source": None} == other.encoder | {"source": None}
            return None if same else "they come from different picture encoders"
        if self.name and other.name and self.name.casefold() != other.name.casefold():
            return f"they are {self.name!r} and {other.name!r}"
        return None
