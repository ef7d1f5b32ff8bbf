"""From streams' messages to episodes as their clients lived them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.recordings.blocks import Entry
from vlnse.recordings.format import Kind, Opening
from vlnse.recordings.index import find_files, index_streams, read_entries
from vlnse.world.observation import RING_FEATURES
from vlnse_client import navigator_pb2 as wire


class RecordedStep(NamedTuple):
    seen: wire.Observation  # with features, even if it was sent with pictures
    decision: wire.Decision
    pictures: wire.Observation | None  # as it was sent, if it had pictures and they were kept
    opening: Opening  # of the stream that answered it

    @property
    def has_no_graph(self) -> bool:
        return RING_FEATURES in self.seen.parts

    @property
    def place(self) -> str:
        """What a decision's path calls the place where it was taken."""
        return str(self.decision.number - 1) if self.has_no_graph else self.seen.viewpoint


class Incident(NamedTuple):
    step: int  # the one that was due, from 1
    kind: str  # "refused", "taken_back" or "failover"
    message: str = ""


@dataclass
class RecordedEpisode:
    name: str  # its id. Where several episodes were given one id, later ones are "id (2)" and so on
    opening: Opening
    began: float  # Unix time
    start: wire.Start = field(default_factory=wire.Start)
    started: wire.Started = field(default_factory=wire.Started)
    steps: list[RecordedStep] = field(default_factory=list)  # without those refused or taken back
    incidents: list[Incident] = field(default_factory=list)
    outcome: str | None = None  # None if its end was not recorded

    def is_continued_by(self, later: "RecordedEpisode") -> bool:
        return self.start.instruction == later.start.instruction and all(
            ours.seen == theirs.seen for ours, theirs in zip(self.steps[:1], later.steps, strict=False)
        )

    def continue_with(self, later: "RecordedEpisode") -> None:
        """Of a step that was sent again, keep the first answer, on which the client acted."""
        kept = self.steps[: later.opening.resent]
        for place, (ours, theirs) in enumerate(zip(kept, later.steps, strict=False)):
            if ours.seen != theirs.seen:  # the step that replaced ours was not recorded
                kept = kept[:place]
                break
        self.steps, self.outcome = kept + later.steps[len(kept) :], later.outcome
        self.incidents += later.incidents


class _Stream(NamedTuple):
    opening: Opening
    model: str  # empty unless the client named it, or the server had a folder of bundles
    entries: list[Entry]


class Recordings:
    """The episodes in some folders, such as those of several replicas. They are read as they are needed.

    `damage` has a sentence on each fault of the files, and `headless` counts the episodes that are left out
    because their beginning is gone. Both are also told on standard error.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.name = ", ".join(path.resolve().name for path in paths)
        self._by_id: dict[str, list[_Stream]] = defaultdict(list)
        streams, self.headless, self.damage = index_streams(find_files(paths))
        for entries in sorted(streams, key=lambda each: each[0].time):
            if stream := _open(entries):
                self._by_id[stream.opening.id].append(stream)
        if not self._by_id:
            empty = f"{', '.join(map(str, paths))} holds no episode from its beginning."
            raise InputError(" ".join([empty, *self.damage[:3]]))
        for each in self.damage:
            note(each)
        if self.headless:
            note(f"Episodes left out because their beginning is gone: {self.headless:,}.")

    def of_model(self, model: str | None, policy: Path) -> Self:
        """Those that can judge the bundle or ensemble file `policy`. By default, the model of its name."""
        names = {stream.model for own in self._by_id.values() for stream in own} - {""}
        if model is None and len(names) < 2:
            return self
        if (chosen := model or policy.absolute().stem) not in names:
            raise InputError(
                f"No recorded episode is of the model {chosen!r}. The recordings name these: "
                f"{', '.join(sorted(names)) or 'none'}. Choose one with --model."
            )
        kept = copy(self)
        by_id = ((name, [each for each in own if each.model == chosen]) for name, own in self._by_id.items())
        kept._by_id = {name: own for name, own in by_id if own}
        return kept

    @property
    def ids(self) -> list[str]:
        """From the oldest to the newest."""
        return list(self._by_id)

    def __len__(self) -> int:
        """About the number of episodes, for a progress bar."""
        return sum(max(1, sum(s.opening.resent is None for s in own)) for own in self._by_id.values())

    def __iter__(self) -> Iterator[RecordedEpisode]:
        for each in self._by_id:
            yield from self.with_id(each)

    def with_id(self, episode_id: str) -> Iterator[RecordedEpisode]:
        for number, episode in enumerate(_join(self._by_id[episode_id]), 1):
            episode.name += f" ({number})" if number > 1 else ""
            yield episode


def _join(streams: list[_Stream]) -> Iterator[RecordedEpisode]:
    """Streams of one id, by time. Replicas' clocks may differ, so time counts only if the id was reused."""
    firsts = [each for each in streams if each.opening.resent is None]
    later = [episode for each in streams if each.opening.resent is not None and (episode := _read(each))]
    later.sort(key=lambda each: each.opening.resent or 0)

    def continued(episode: RecordedEpisode, until: float) -> RecordedEpisode:
        for place, each in enumerate(waiting := later.copy()):
            if each.began < until and episode.is_continued_by(each):
                episode.continue_with(each)
                del later[place - len(waiting)]
        return episode

    for place, stream in enumerate(firsts, 1):
        is_last = place == len(firsts)
        # One without steps that is followed by another is a start that the client tried again.
        if (episode := _read(stream)) and (is_last or episode.steps or episode.incidents):
            yield continued(episode, float("inf") if is_last else firsts[place].entries[0].time)
    while later:  # their first streams were not recorded, but they hold every step
        yield continued(later.pop(0), float("inf"))


def _open(entries: list[Entry]) -> _Stream | None:
    try:
        opening, *messages = (data for _, data in read_entries(entries[:3]))  # then the Start, and Started
        model = wire.Reply.FromString(messages[1]).started.model if len(messages) > 1 else ""
        return _Stream(Opening.model_validate_json(opening), model, entries)
    except FileNotFoundError:
        return None
    except (ValidationError, DecodeError):
        raise _foreign(entries[0]) from None


def _read(stream: _Stream) -> RecordedEpisode | None:
    opening, _, entries = stream
    episode, sent = RecordedEpisode(opening.id, opening, entries[0].time), None
    if opening.resent is not None:
        episode.incidents.append(Incident(opening.resent + 1, "failover"))
    try:
        for entry, data in read_entries(entries[1:]):
            if entry.kind == Kind.ENDING:
                episode.outcome = data.decode(errors="replace")
            elif entry.kind == Kind.REPLY:
                _note_reply(episode, opening, sent, wire.Reply.FromString(data))
                sent = None
            elif (request := wire.Request.FromString(data)).HasField("start"):
                episode.start = request.start
            else:
                sent = request.step.observation
    except FileNotFoundError:  # a running server has just dropped it
        return None
    except DecodeError:
        raise _foreign(entries[0]) from None
    return episode if episode.start.instruction else None


def _note_reply(
    episode: RecordedEpisode, opening: Opening, sent: wire.Observation | None, reply: wire.Reply
) -> None:
    steps, decision = episode.steps, reply.decision
    if reply.HasField("started"):
        episode.started = reply.started
    elif reply.HasField("refusal"):
        episode.incidents.append(Incident(len(steps) + 1, "refused", reply.refusal.message))
    else:
        if decision.number <= len(steps):
            episode.incidents.append(Incident(decision.number, "taken_back"))
        seen, pictures = (decision.encoded, sent) if decision.HasField("encoded") else (sent, None)
        steps[decision.number - 1 :] = [RecordedStep(seen or wire.Observation(), decision, pictures, opening)]


def _foreign(entry: Entry) -> InputError:
    return InputError(f"{entry.path} has messages that no vlnse-server wrote. Move it away.")
