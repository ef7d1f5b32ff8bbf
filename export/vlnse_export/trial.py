"""The agreement of an export with torch, on the user's own episodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from vlnse.base.arrays import Floats
from vlnse.base.terminal import note, progress
from vlnse.bundle.agreement import Agreement, Voted, same_decision
from vlnse.bundle.encoder import OnnxEncoder
from vlnse.ensemble.action_space import best_option
from vlnse.ensemble.engine import Ensemble
from vlnse.evaluation.local import evaluate
from vlnse.evaluation.walks import Evaluation
from vlnse.pictures.extraction import encoded_views
from vlnse.pictures.folders import Viewpoint
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.replay import BATCH, replay, replay_batch, unbundled
from vlnse.world.features import ViewFeatures, features_for
from vlnse.world.splits import Split


@dataclass
class SplitTrial:
    split: Split
    features_file: Path
    features_name: str | None = None
    drop_logits: bool = False
    objects_file: Path | None = None
    _opened: ViewFeatures | None = None
    _seen_anew: dict[str, Floats] = field(default_factory=dict)

    def check(self, exact: Ensemble) -> None:
        """Refuse, before the export's work, episodes that the members cannot take."""
        self.features(exact)

    def features(self, ensemble: Ensemble) -> ViewFeatures:
        """Opened once the members are known, as the file may end in logits that they do not read."""
        if self._opened is None:
            self._opened = features_for(
                ensemble.spec.features,
                self.features_file,
                self.split,
                name=self.features_name,
                drop_logits=self.drop_logits,
                objects=self.objects_file,
            )
        return self._opened

    def see_anew(self, encoder: OnnxEncoder, photos: Sequence[Viewpoint]) -> None:
        """The export will walk on its own encoder's features of these, so that its rounding counts too."""
        photos = [
            each for each in photos if each.key.startswith(tuple(f"{scan}_" for scan in self.split.scans))
        ]
        found = encoded_views(photos, encoder.spec.preprocessing, encoder.encode)
        self._seen_anew = {viewpoint.key: views for viewpoint, views in found}

    def agreement(self, ours: Ensemble, exact: Ensemble) -> Agreement:
        """Each walks by itself. Decisions count until the walks part, since only those saw the same."""
        (expected, exact_walks), (found, our_walks) = (
            self._walk(exact, self.features(exact), "torch"),
            self._walk(ours, self.features(ours).with_views(self._seen_anew), "the export"),
        )
        same = []
        for row, votes in expected.items():
            for own, theirs in zip(found[row], votes, strict=False):
                same.append(same_decision(own, theirs))
                if best_option(own.scores) != best_option(theirs.scores):
                    break
        walks = {"exact": exact_walks, "exported": our_walks} if self.split.has_goals else {}
        return Agreement(
            decisions=len(same),
            same=sum(same),
            episodes=self.split.name,
            provider=ours.provider,
            success={name: walked.metrics()["sr"] for name, walked in walks.items()},
        )

    def _walk(
        self, ensemble: Ensemble, features: ViewFeatures, label: str
    ) -> tuple[dict[int, list[Voted]], Evaluation]:
        votes: dict[int, list[Voted]] = defaultdict(list)
        with progress(f"{self.split.name} under {label}", len(self.split.episodes)) as advance:
            walked = evaluate(
                ensemble,
                self.split,
                features,
                advance=advance,
                on_step=lambda row, outcome: votes[row].append(Voted.of(outcome)),
            )
        return votes, walked


@dataclass(frozen=True)
class RecordedTrial:
    recordings: Recordings

    def check(self, exact: Ensemble) -> None:
        replayed = replay(unbundled(exact), self.recordings, total=None)
        next(each for each in replayed if each.outcomes)

    def agreement(self, ours: Ensemble, exact: Ensemble) -> Agreement:
        """Both see the recorded observations. The recorded decisions, perhaps another's, do not count."""
        same, left_out, exported = list[bool](), 0, unbundled(ours)
        expected = replay(unbundled(exact), self.recordings, len(self.recordings))
        while batch := list(islice(expected, BATCH)):
            for own, theirs in zip(
                replay_batch(exported, [each.episode for each in batch]), batch, strict=True
            ):
                pairs = zip(own.outcomes, theirs.outcomes, strict=False)
                same += [same_decision(Voted.of(found), Voted.of(wanted)) for found, wanted in pairs]
                same += [False] * (len(theirs.outcomes) - len(own.outcomes))  # its scores were not finite
                left_out += bool(theirs.refusal)
        if left_out:
            note(f"Recorded episodes that these members cannot take to their end: {left_out:,}.")
        return Agreement(decisions=len(same), same=sum(same), episodes="recorded", provider=ours.provider)


Trial: TypeAlias = SplitTrial | RecordedTrial
