"""The agreement of an export with torch, on the user's own episodes."""

from collections import defaultdict
from dataclasses import dataclass

from vlnse.base.arrays import Floats
from vlnse.base.terminal import progress
from vlnse.bundle.agreement import Agreement, same_decision
from vlnse.ensemble.action_space import best_option
from vlnse.ensemble.engine import Ensemble
from vlnse.evaluation.local import evaluate
from vlnse.evaluation.walks import Evaluation
from vlnse.world.features import ViewFeatures
from vlnse.world.splits import Split


@dataclass(frozen=True)
class Trial:
    split: Split
    features: ViewFeatures

    def agreement(self, ours: Ensemble, exact: Ensemble) -> Agreement:
        """Each walks by itself. Decisions count until the walks part, since only those saw the same."""
        (expected, exact_walks), (found, our_walks) = (
            self._walk(exact, "torch"),
            self._walk(ours, "the export"),
        )
        same = []
        for row, votes in expected.items():
            for own, theirs in zip(found[row], votes, strict=False):
                same.append(same_decision(own, theirs))
                if best_option(own) != best_option(theirs):
                    break
        walks = {"exact": exact_walks, "exported": our_walks} if self.split.has_goals else {}
        return Agreement(
            decisions=len(same),
            same=sum(same),
            episodes=self.split.name,
            provider=ours.provider,
            success={name: walked.metrics()["sr"] for name, walked in walks.items()},
        )

    def _walk(self, ensemble: Ensemble, label: str) -> tuple[dict[int, list[Floats]], Evaluation]:
        votes: dict[int, list[Floats]] = defaultdict(list)
        with progress(f"{self.split.name} under {label}", len(self.split.episodes)) as advance:
            walked = evaluate(
                ensemble,
                self.split,
                self.features,
                advance=advance,
                on_step=lambda row, outcome: votes[row].append(outcome.scores),
            )
        return votes, walked
