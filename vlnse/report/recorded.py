"""The report of a server's recordings, which have no split and no goal."""

from collections import Counter, deque
from collections.abc import Sequence
from datetime import UTC, datetime

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import Record
from vlnse.ensemble.vote import Vote
from vlnse.recordings.episodes import Incident, RecordedEpisode, Recordings
from vlnse.report.episodes import Step, rounded
from vlnse.report.recorded_map import GhostTracing, RecordedMap, Tracing
from vlnse_client import navigator_pb2 as wire
from vlnse_client.answers import decode_decision

VERSION = 3  # 3 added objects
NO_END = "no end was recorded"
FILTERS = {
    "unfinished": "it did not end by choosing STOP",
    "refused": "a step was refused",
    "failover": "it moved to another stream",
    "taken_back": "a step was taken back",
    "outvoted": "a member was outvoted",
}
_INCIDENTS = {
    "refused": "An observation was refused: ",
    "failover": "The client had replayed the episode on another stream.",
    "taken_back": "An earlier observation was taken back, as its answer came too late.",
}


class NotedStep(Step):
    notes: list[str]


class Trail(Record):
    viewpoints: list[int]


class RecordedShown(Record):
    id: str
    words: list[str]
    names: list[str]  # of the members
    vote: Vote
    map: RecordedMap
    ensemble: Trail
    steps: list[NotedStep]
    facts: list[tuple[str, str]]
    filters: list[str]  # those of FILTERS that it passes


class RecordedViewer(Record):
    episodes: list[RecordedShown]  # the newest first


class RecordedReport(Record):
    version: int = VERSION
    recordings: str
    episodes: int
    steps: int
    first: str  # when the first episode began
    last: str
    bundles: dict[str, int]  # steps that each answered
    outcomes: dict[str, int]  # episodes
    filters: dict[str, int]  # episodes that pass each of FILTERS
    viewer: RecordedViewer
    # A report of version 1 lacks these.
    damage: list[str] = []  # a sentence on each fault of the files
    left_out: int = 0  # episodes whose beginning is gone


def report_recordings(recordings: Recordings, count: int, ids: Sequence[str]) -> RecordedReport:
    """The viewer has the newest `count` episodes, and those with these `ids`."""
    if unknown := set(ids) - set(recordings.ids):
        raise InputError(
            f"{recordings.name} has no episode {some_of(unknown)}. Its ids look like {recordings.ids[0]}."
        )
    bundles, outcomes, filters, times = Counter[str](), Counter[str](), Counter[str](), []
    newest, named = deque[RecordedShown](maxlen=count), list[RecordedShown]()
    recent = set(recordings.ids[::-1][:count])
    for episode in recordings:
        bundles.update(step.decision.bundle for step in episode.steps)
        outcomes[episode.outcome or NO_END] += 1
        filters.update(_filters(episode))
        times.append(episode.began)
        if episode.opening.id in ids:
            named.append(_shown(episode))
        elif episode.opening.id in recent:
            newest.append(_shown(episode))
    if not times:
        raise InputError(f"{recordings.name} holds no episode from its beginning.")
    return RecordedReport(
        recordings=recordings.name,
        episodes=len(times),
        steps=bundles.total(),
        first=_time(min(times)),
        last=_time(max(times)),
        bundles=dict(bundles.most_common()),
        outcomes=dict(outcomes.most_common()),
        filters={name: filters[name] for name in FILTERS},
        viewer=RecordedViewer(episodes=[*named, *reversed(newest)]),
        damage=recordings.damage,
        left_out=recordings.headless,
    )


def _filters(episode: RecordedEpisode) -> list[str]:
    found = {each.kind for each in episode.incidents}
    if not episode.steps or episode.steps[-1].decision.stop_reason != wire.STOP_REASON_CHOSEN:
        found.add("unfinished")
    if any(step.decision.agreement < 1 for step in episode.steps):
        found.add("outvoted")
    return [name for name in FILTERS if name in found]


def _shown(episode: RecordedEpisode) -> RecordedShown:
    tracing = GhostTracing() if episode.steps and episode.steps[0].has_no_graph else Tracing(episode.steps)
    steps, first = [], episode.opening
    of_model = f" of {episode.started.model}" if episode.started.model else ""
    for number, step in enumerate(episode.steps, 1):
        tracing.add(step)
        decision = decode_decision(step.decision, episode.started, episode.name, 0.0)
        notes = [_told(each) for each in episode.incidents if each.step == number]
        if tracing.strayed:
            notes.append("This is not where the last decision led.")
        if step.opening.members != first.members:
            notes.append(f"The members at this step were {', '.join(step.opening.members)}.")
        seconds = decision.queue_seconds + decision.compute_seconds
        steps.append(
            NotedStep(
                vote=rounded(decision.scores),
                member_scores=rounded(decision.member_scores),
                attention=rounded(step.decision.attention[:]),
                at=len(tracing.walk) - 1,
                options=[tracing.numbers[each] for each in decision.options],
                path=[tracing.numbers[each] for each in decision.path],
                stop_reason=decision.stop_reason,
                confidence=decision.confidence,
                objects={name: round(score, 3) for name, score in decision.object_scores.items()},
                named=decision.object,
                notes=[*notes, f"Bundle {decision.bundle}{of_model} answered in {1000 * seconds:.1f} ms."],
            )
        )
    way_back = steps[-1].path or [] if steps and steps[-1].stop_reason else []
    facts = [("began", _time(episode.began)), ("client", first.peer), ("outcome", episode.outcome or NO_END)]
    if episode.started.truncated:
        facts.append(("instruction", "It was too long, and lost its end."))
    if unknown := episode.started.unknown_words:
        facts.append(("unknown words", ", ".join(unknown)))
    return RecordedShown(
        id=episode.name,
        words=episode.start.instruction.split(),
        names=first.members,
        vote=first.vote,
        map=tracing.map,
        ensemble=Trail(viewpoints=tracing.walk + way_back),
        steps=steps,
        facts=facts + [(f"step {each.step}", _told(each)) for each in episode.incidents],
        filters=_filters(episode),
    )


def _told(incident: Incident) -> str:
    return _INCIDENTS[incident.kind] + incident.message


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
