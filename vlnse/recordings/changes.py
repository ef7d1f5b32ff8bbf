"""Which recorded decisions another ensemble would change."""

from collections.abc import Sequence

import numpy as np

from vlnse.base.files import Record
from vlnse.bundle.self_check import TOLERANCE
from vlnse.ensemble.action_space import Decision
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.recordings.episodes import RecordedStep, Recordings
from vlnse.recordings.replay import replay
from vlnse.world.objects import OBJECT_SCORES
from vlnse_client import navigator_pb2 as wire


class Choice(Record):
    stop: bool
    place: str | None  # where it goes; on STOP, where it walks back to, if anywhere
    object: str | None = None  # that it names

    def __str__(self) -> str:
        if not self.stop:
            return repr(self.place)
        back = f", back to {self.place!r}" if self.place else ""
        return f"STOP{back}, naming {self.object!r}" if self.object else f"STOP{back}"


class Change(Record):
    episode: str
    step: int  # from 1
    recorded: Choice
    replayed: Choice
    margin: float | None  # by which the recorded vote's best led its second; None with no second


class Refusal(Record):
    episode: str
    step: int  # this step and all later ones count as changed
    message: str


class Changes(Record):
    bundle: str
    recorded_bundles: list[str]
    episodes: int
    steps: int
    agreement: float  # the share of steps with the same decision
    changed_steps: int
    changed_episodes: int
    changes: list[Change]
    refused: list[Refusal]


def find_changes(loaded: LoadedEnsemble, recordings: Recordings) -> Changes:
    changes, refused, bundles = list[Change](), list[Refusal](), set[str]()
    episodes = steps = same = 0
    for each in replay(loaded, recordings, len(recordings)):
        name, recorded = each.episode.name, each.episode.steps
        episodes, steps = episodes + 1, steps + len(recorded)
        bundles.update(step.decision.bundle for step in recorded)
        for number, outcome in enumerate(each.outcomes, 1):
            old, new = recorded[number - 1].decision, outcome.decide(each.max_moves)
            if is_same(recorded[:number], new):
                same += 1
                continue
            changes.append(
                Change(
                    episode=name,
                    step=number,
                    recorded=_choice(bool(old.stop_reason), old.path, old.object),
                    replayed=_choice(new.stop, new.path, new.object),
                    margin=old.margin if old.options else None,
                )
            )
        if each.refusal:
            refused.append(Refusal(episode=name, step=len(each.outcomes) + 1, message=each.refusal))
    return Changes(
        bundle=loaded.id,
        recorded_bundles=sorted(bundles),
        episodes=episodes,
        steps=steps,
        agreement=same / steps,
        changed_steps=steps - same,
        changed_episodes=len({each.episode for each in changes} | {each.episode for each in refused}),
        changes=changes,
        refused=refused,
    )


def _choice(stop: bool, path: Sequence[str], named: str | None) -> Choice:
    return Choice(stop=stop, place=path[-1] if path else None, object=named or None)


def is_same(steps: Sequence[RecordedStep], new: Decision) -> bool:
    """As the last of `steps`. Where that was a tie, which rounding decides, either side of it will do."""
    old, here = steps[-1].decision, steps[-1].place
    if new.stop and old.stop_reason:
        last_visits = {step.place: step.decision for step in steps}
        ours, theirs = (last_visits[path[-1] if path else here] for path in (new.path, old.path))
        return abs(ours.probabilities[-1] - theirs.probabilities[-1]) <= TOLERANCE and _is_best(
            new.object, ours
        )
    if new.stop_reason == "move_limit" or old.stop_reason == wire.STOP_REASON_MOVE_LIMIT:
        return False
    scores = dict(zip([*old.options, None], old.scores, strict=True))
    chosen = None if new.stop else new.path[-1]
    return chosen in scores and scores[chosen] >= max(old.scores) - TOLERANCE


def _is_best(named: str | None, old: wire.Decision) -> bool:
    """Whether that decision had this object, or none, as its best."""
    objects = old.outputs.get(OBJECT_SCORES, wire.Part())
    scores = dict(zip(objects.ids, np.frombuffer(objects.values, "<f4").tolist(), strict=True))
    if named is None:
        return not scores
    return named in scores and scores[named] >= max(scores.values()) - TOLERANCE
