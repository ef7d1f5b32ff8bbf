"""A step's pictures are replaced by their features. From there on it is a step like any other."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.pictures.decoding import Picture, read_panorama, read_view
from vlnse.pictures.projection import cut_panorama
from vlnse.pictures.spec import PictureEncoder, Pixels, Preprocessing
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import invalid
from vlnse.protocol.requests import FLOAT32, read_observation
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.world.observation import MAX_HEADING, RING, VIEWS, nearest_view
from vlnse_client import navigator_pb2 as wire


@dataclass(frozen=True)
class SentPicture:
    """One candidate's picture, or a panorama and the views to cut from it."""

    name: str
    data: bytes
    heading: float | None = None  # of a panorama's centre column
    views: list[int] = field(default_factory=list)

    @property
    def count(self) -> int:
        return 1 if self.heading is None else len(self.views)

    def read(self, max_pixels: int) -> Picture:
        """Its header alone, which is quick. This and `cut` raise InputError."""
        return (read_view if self.heading is None else read_panorama)(self.data, self.name, max_pixels)

    def cut(self, picture: Picture, preprocessing: Preprocessing) -> list[Pixels]:
        """Decode it, into the encoder's input for each view."""
        image = picture.decode()
        if self.heading is None:
            return [preprocessing.prepare(image)]
        views = cut_panorama(image, self.heading, self.views, preprocessing.window, picture.tilt)
        return [preprocessing.prepare(view) for view in views]


def encode_pictures(sent: Sequence[SentPicture], encoder: PictureEncoder, max_pixels: int) -> list[Floats]:
    try:
        read = [(each, each.read(max_pixels)) for each in sent]
        preprocessing = encoder.spec.preprocessing
        views = [view for each, picture in read for view in each.cut(picture, preprocessing)]
    except InputError as error:
        raise invalid(str(error)) from None
    batches = (np.stack(views[first : first + 8]) for first in range(0, len(views), 8))
    return [row for batch in batches for row in encoder.encode(batch)]


def has_pictures(seen: wire.Observation) -> bool:
    return bool(seen.panorama_picture or seen.ring or seen.depths) or any(
        each.picture for each in seen.candidates[:]
    )


class Pictures:
    """Takes the pictures out of `seen` and checks the rest of it, before they have cost anything."""

    def __init__(self, seen: wire.Observation, loaded: LoadedEnsemble, limits: Limits) -> None:
        if seen.depths:
            raise invalid(
                f"The members of bundle {loaded.id} read no depths. They need candidates to choose from."
            )
        if loaded.encoder is None:
            raise invalid(
                f"Bundle {loaded.id} has no picture encoder, and features from any other encoder than the "
                "members' own would give confident nonsense. Send features, or serve a bundle whose members "
                "were trained on a file from `vlnse features` and exported with their encoder."
            )
        self._encoder, self._max_pixels = loaded.encoder, limits.max_picture_pixels
        self.sent: list[SentPicture] = []
        self._own: dict[
            int, int
        ] = {}  # the candidates with pictures, and their rows among the views of `sent`
        known: dict[bytes, int] = {}

        def row_of(name: str, data: bytes) -> int:
            """Two candidates in one direction have the same picture, which is encoded once."""
            if data not in known:
                known[data] = len(self.sent)
                self.sent.append(SentPicture(name, data))
            return known[data]

        self._cut: list[int] = []  # those that the panorama must show
        panorama, heading = seen.panorama_picture, _panorama_heading(seen)
        ring = _ring(seen)
        seen.ClearField("ring")
        seen.ClearField("panorama_picture")
        seen.ClearField("panorama_heading")

        blank = bytes(FLOAT32.itemsize * loaded.spec.features.width)
        for index, candidate in enumerate(seen.candidates[: limits.max_candidates]):  # more are refused below
            name = repr(candidate.id[: limits.max_id_chars])
            if data := candidate.picture:
                if candidate.features:
                    raise invalid(f"Candidate {name} has both features and a picture. Send one of them.")
                self._own[index] = row_of(f"The picture of candidate {name}", data)
                candidate.picture, candidate.features = b"", blank
            elif (panorama or ring) and not candidate.features:
                self._cut.append(index)
                candidate.features = blank
        self._whole = bool(panorama or ring) and loaded.needs_panorama
        if self._whole:
            seen.panorama = blank * VIEWS
        read_observation(seen, loaded, limits)

        # As in training, a candidate is shown by the nearest of the 36 views in the map's frame.
        cut = (seen.candidates[index] for index in self._cut)
        self._showing = [int(nearest_view(seen.heading + each.heading, each.elevation)) for each in cut]
        views = sorted(range(VIEWS) if self._whole else set(self._showing))
        self._rows = {view: row for row, view in enumerate(views, len(self.sent))}
        if panorama:
            self.sent.append(SentPicture("The panorama", panorama, heading, views))
        elif ring:
            ahead = int(nearest_view(seen.heading, 0.0))
            places = {view: (view - ahead) % RING for view in views}
            self._rows = {view: row_of(f"Picture {at} of the ring", ring[at]) for view, at in places.items()}
        # As bytes and without the blanks, because a message keeps the memory of all that it ever held.
        for index in (*self._own, *self._cut):
            seen.candidates[index].features = b""
        if self._whole:
            seen.panorama = b""
        seen.viewpoint = seen.viewpoint[: limits.max_id_chars]  # unchecked, if no member reads it
        for name in seen.parts.keys() - loaded.parts.keys():  # likewise
            del seen.parts[name]
        seen.DiscardUnknownFields()
        self._rest = seen.SerializeToString()

    def encode(self) -> list[Floats]:
        """A row of features for each view of `sent`, on this thread. A server schedules the work instead."""
        return encode_pictures(self.sent, self._encoder, self._max_pixels)

    def encoded(self, features: list[Floats]) -> wire.Observation:
        """The observation, given a row of `features` for each view of `sent`."""
        seen = wire.Observation.FromString(self._rest)
        rows = [row.astype(FLOAT32).tobytes() for row in features]
        for index, row in self._own.items():
            seen.candidates[index].features = rows[row]
        by_view = {view: rows[row] for view, row in self._rows.items()}
        for index, view in zip(self._cut, self._showing, strict=True):
            seen.candidates[index].features = by_view[view]
        if self._whole:
            seen.panorama = b"".join(by_view.values())
        return seen


def _ring(seen: wire.Observation) -> list[bytes]:
    if seen.ring and (seen.panorama or seen.panorama_picture):
        raise invalid("The observation has both a ring and a panorama. Send one of them.")
    if len(seen.ring) not in (0, RING):
        raise invalid(
            f"The ring has {len(seen.ring)} pictures. It needs {RING}: straight ahead, and then clockwise."
        )
    return seen.ring[:]


def _panorama_heading(seen: wire.Observation) -> float:
    if not seen.panorama_picture:
        return 0.0
    if seen.panorama:
        raise invalid("The observation has both panorama features and a panorama_picture. Send one of them.")
    if not seen.HasField("panorama_heading"):
        raise invalid(
            "A panorama_picture needs panorama_heading, the map heading of its centre column. For a camera "
            "that turns with the robot and faces forwards, that is the robot's own heading."
        )
    if not abs(seen.panorama_heading) <= MAX_HEADING:
        raise invalid(
            f"panorama_heading is {seen.panorama_heading:g}, and must be finite and within 4 pi: is it in "
            "degrees? Send radians."
        )
    return seen.panorama_heading
