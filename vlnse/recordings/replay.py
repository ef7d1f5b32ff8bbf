"""Running recorded observations through an ensemble. They stay as recorded, whatever it decides."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import count, islice

from vlnse.base.errors import InputError
from vlnse.base.terminal import progress
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import Ensemble, EpisodeState, Outcome
from vlnse.ensemble.instruction import Instruction
from vlnse.protocol.limits import Limits
from vlnse.protocol.pictures import encode_pictures
from vlnse.protocol.refusals import Refused
from vlnse.protocol.requests import advance, read_observation, read_start
from vlnse.protocol.sources import Contents, LoadedEnsemble
from vlnse.recordings.episodes import RecordedEpisode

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
    engine, instructions = loaded.ensemble, dict[int, Instruction]()
    for row, each in enumerate(batch):
        with _noting_refusal(each):
            instructions[row] = _instruction(each, loaded)
    first = engine.start(list(instructions.values())) if instructions else []
    states: dict[int, EpisodeState] = dict(zip(instructions, first, strict=True))
    for step in count():
        spaces: dict[int, ActionSpace] = {}
        for row, state in states.items():
            if step < len((each := batch[row]).episode.steps):
                with _noting_refusal(each):
                    seen, _, pictures, _ = each.episode.steps[step]
                    if each.encodes and pictures:
                        seen = encode_pictures(copy(pictures), loaded, _LIMITS)
                    spaces[row] = advance(state.space, read_observation(seen, loaded, _LIMITS))
        if not spaces:
            break
        outcomes: dict[int, Outcome] = {}
        for size in set(map(engine.size_class, spaces.values())):
            rows = [row for row, space in spaces.items() if engine.size_class(space) == size]
            work = engine.step_work([states[row] for row in rows], [spaces[row] for row in rows])
            outcomes.update(zip(rows, engine.run(work), strict=True))
        states = {}
        for row, outcome in outcomes.items():
            if outcome.finite:
                batch[row].outcomes.append(outcome)
                states[row] = outcome.state
            else:
                batch[row].refusal = "The model's scores are not finite."
    return batch


def _instruction(replayed: Replayed, loaded: LoadedEnsemble) -> Instruction:
    """Checked as after a failover, which refuses features of another kind, but not pinned to a bundle."""
    episode, start = replayed.episode, copy(replayed.episode.start)
    start.bundle, start.replay.features_identity = "", episode.started.features_identity
    is_other = episode.started.features_identity != loaded.features_identity
    if is_other and loaded.encoder and all(step.pictures for step in episode.steps):
        replayed.encodes = True
        start.ClearField("replay")
    return read_start(start, loaded, _LIMITS)


@contextmanager
def _noting_refusal(replayed: Replayed) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        replayed.refusal = str(refusal)
