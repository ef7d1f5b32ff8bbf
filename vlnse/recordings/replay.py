"""Running recorded observations through an ensemble. They stay as recorded, whatever it decides."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import islice

from vlnse.base.errors import InputError
from vlnse.base.terminal import progress
from vlnse.ensemble.engine import Ensemble, Outcome
from vlnse.protocol.limits import Limits
from vlnse.protocol.navigation import Navigation, begin_together, step_together
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Contents, LoadedEnsemble
from vlnse.recordings.episodes import RecordedEpisode
from vlnse_client import navigator_pb2 as wire

BATCH = 32  # episodes that step together
# The server that recorded a step has held it to limits of its own, which may be above the defaults.
_LIMITS = Limits(max_candidates=2**16, max_picture_pixels=80_000_000)


@dataclass
class Replayed:
    episode: RecordedEpisode
    max_moves: int
    outcomes: list[Outcome] = field(default_factory=list)  # of its steps, up to any that was refused
    refusal: str | None = None  # what a server with this ensemble would have said
    encodes: bool = False  # whether features come from the recorded pictures

    @property
    def goes_on(self) -> bool:
        return self.refusal is None and len(self.outcomes) < len(self.episode.steps)

    def next_observation(self) -> wire.Observation:
        step = self.episode.steps[len(self.outcomes)]
        return copy(step.pictures) if self.encodes and step.pictures else step.seen


def unbundled(ensemble: Ensemble) -> LoadedEnsemble:
    return LoadedEnsemble(Contents("(this ensemble)", 0), "fp32", ensemble, None)


def replay(
    loaded: LoadedEnsemble, episodes: Iterable[RecordedEpisode], total: int | None
) -> Iterator[Replayed]:
    """Episodes without a step are left out. Raises InputError at the end if no step could be replayed.

    `total` is for a progress bar.
    """
    stepped, refusal = False, "no step was recorded."
    waiting = iter(episodes)
    with progress("Replaying", total or 0, shown=total is not None) as advance_bar:
        while batch := list(islice(waiting, BATCH)):
            for each in replay_batch(loaded, [episode for episode in batch if episode.steps]):
                stepped, refusal = stepped or bool(each.outcomes), each.refusal or refusal
                yield each
            advance_bar(len(batch))
    if not stepped:
        raise InputError(f"None of the recorded episodes can be replayed: {refusal}")


def replay_batch(loaded: LoadedEnsemble, episodes: list[RecordedEpisode]) -> list[Replayed]:
    batch = [Replayed(each, each.start.max_moves or loaded.spec.max_moves) for each in episodes]
    going: list[tuple[Replayed, Navigation]] = []
    for each in batch:
        try:
            going.append((each, Navigation(_start(each, loaded), loaded, _LIMITS)))
        except Refused as refusal:
            each.refusal = str(refusal)
    begin_together([navigation for _, navigation in going])
    while going := [(each, navigation) for each, navigation in going if each.goes_on]:
        replayed, navigations = zip(*going, strict=True)
        answers = step_together(navigations, [each.next_observation() for each in replayed])
        for each, answer in zip(replayed, answers, strict=True):
            if isinstance(answer, Refused):
                each.refusal = str(answer)
            else:
                each.outcomes.append(answer.outcome)
    return batch


def _start(replayed: Replayed, loaded: LoadedEnsemble) -> wire.Start:
    """To be checked as after a failover, which refuses features of another kind, but pinned to no bundle."""
    episode, start = replayed.episode, copy(replayed.episode.start)
    start.bundle, start.replay.features_identity = "", episode.started.features_identity
    is_other = episode.started.features_identity != loaded.features_identity
    if is_other and loaded.encoder and all(step.pictures for step in episode.steps):
        replayed.encodes = True
        start.ClearField("replay")
    return start
