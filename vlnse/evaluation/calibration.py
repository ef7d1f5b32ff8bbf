"""Fitting an ensemble's confidence to episodes whose outcomes are known, and judging it on others."""

from collections.abc import Callable, Container, Sequence
from itertools import compress
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble.confidence import INPUTS, Calibration, cut_short, logistic
from vlnse.ensemble.engine import Ensemble
from vlnse.evaluation.local import evaluate
from vlnse.world.features import ViewFeatures
from vlnse.world.splits import Split

# An ensemble gathers evidence only if it is calibrated. This one is always half sure.
UNDECIDED = Calibration(walking=[0.0] * (INPUTS + 1), stopping=[0.0] * (INPUTS + 1))
FEWEST_EPISODES = 20
FOLDS, BINS = 5, 10
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_BEYOND_CHANCE = 1.645  # standard errors, which guessing passes one time in twenty
_RIDGE = 30  # on standardised inputs, for each step of an average episode, since its steps share one outcome


class Grouped(Protocol):
    @property
    def group(self) -> str: ...
    @property
    def familiar(self) -> bool: ...


G = TypeVar("G", bound=Grouped)


class Case(NamedTuple):
    """One episode."""

    evidence: Sequence[tuple[Doubles, bool]]  # `Outcome.evidence` at each step
    success: bool
    group: str  # episodes that tend to fail together, and so must not be split between fitting and judging
    familiar: bool = False  # in a building where a member was trained
    is_cut_short: bool = False  # the move limit ended it, while its vote was to go on

    def under_limit(self, max_moves: int) -> "Case":
        """A step that the limit turned into STOP is not one of a walk that goes on, so no fit may read it."""
        steps, (_, stops) = len(self.evidence), self.evidence[-1]
        if stops or steps < max_moves:
            return self
        return self._replace(evidence=self.evidence[: max(max_moves, steps - 1)], is_cut_short=True)

    def confidences(self, calibration: Calibration) -> Doubles:
        """At each step, as a robot would be told."""
        each = calibration.confidence(*map(np.array, zip(*self.evidence, strict=True)))
        return np.array([*each, cut_short(each[-1])] if self.is_cut_short else each)


class Cost(Record):
    """Of asking a person when the confidence is below a threshold. All in percent."""

    handed_over: float
    success_of_rest: float | None  # None if no episode is left


class Threshold(Record):
    confidence: float
    at_end: Cost  # if only the last step's confidence counts
    at_any_step: Cost


class Quality(Record):
    """Of the confidence at each episode's end, from fits that had not seen that episode's group."""

    episodes: int
    sr: float
    auroc: float | None  # None unless there are both successes and failures
    calibration_error: float
    thresholds: list[Threshold]
    # The nth is the percentage of all episodes that failed, and yet ended with a confidence of n% or more.
    false_arrivals: list[float]

    def require_skill(self) -> None:
        """A confidence that cannot tell failure from success would only make a robot seem careful."""
        successes = round(self.episodes * self.sr / 100)
        if self.auroc is None:
            raise InputError(
                f"All {self.episodes:,} episodes {'succeeded' if successes else 'failed'}, so nothing tells "
                "failure from success, and no calibration was stored. Use episodes with both outcomes."
            )
        # The spread of a guesser's AUROC, as in the Mann-Whitney test.
        spread = np.sqrt((self.episodes + 1) / (12 * successes * (self.episodes - successes)))
        if self.auroc <= (lucky := 0.5 + _BEYOND_CHANCE * spread):
            raise InputError(
                f"The confidence is no better than chance, so it was not stored. Its AUROC is "
                f"{self.auroc:.3f}, and with {successes:,} successes in {self.episodes:,} episodes, guessing "
                f"can reach {min(lucky, 1):.3f}. Calibrate on more episodes of both outcomes."
            )


def walk_cases(
    ensemble: Ensemble,
    split: Split,
    features: ViewFeatures,
    trained_on: Container[str],
    advance: Callable[[int], None],
) -> list[Case]:
    """`ensemble` must be calibrated, if only as UNDECIDED."""
    evidence: list[list[tuple[Doubles, bool]]] = [[] for _ in split.episodes]
    walked = evaluate(
        ensemble,
        split,
        features,
        advance=advance,
        on_step=lambda row, outcome: evidence[row].append(outcome.evidence()),
    )
    groups = groups_of(split)
    return [
        Case(own, bool(scores.sr), group, episode.scan in trained_on).under_limit(ensemble.spec.max_moves)
        for own, scores, group, episode in zip(evidence, walked.scores(), groups, split.episodes, strict=True)
    ]


def groups_of(split: Split) -> list[str]:
    by_building = len(split.scans) >= FOLDS
    return [each.scan if by_building else f"{each.scan}/{each.path_id}" for each in split.episodes]


def folds_of(cases: Sequence[G]) -> tuple[Sequence[G], Sequence[G], list[tuple[list[G], list[int]]]]:
    """The cases to judge, the helpers, and for each fold the cases outside it and the places of its own.

    Beside episodes in new buildings, familiar ones help to weigh the signs, and are not judged.
    """
    new = [case for case in cases if not case.familiar]
    cases, helpers = (new, [case for case in cases if case.familiar]) if new else (cases, [])
    names, groups = np.unique([case.group for case in cases], return_inverse=True)
    if len(cases) < FEWEST_EPISODES or len(names) < FOLDS:
        raise InputError(
            f"Calibration needs at least {FEWEST_EPISODES} episodes along {FOLDS} different paths, and a few "
            f"hundred to be good. There are {len(cases)}, along {len(names)}"
            + (" in buildings where no member was trained." if helpers else ".")
        )
    folds = [
        (list(compress(cases, groups % FOLDS != fold)), np.flatnonzero(groups % FOLDS == fold).tolist())
        for fold in range(FOLDS)
    ]
    return cases, helpers, folds


def calibrate(cases: Sequence[Case]) -> tuple[Calibration, Quality]:
    """Refuses a fit that is no better than chance."""
    cases, helpers, folds = folds_of(cases)
    traces = [np.empty(0)] * len(cases)
    for others, places in folds:
        fitted = fit(others, helpers)
        for place in places:
            traces[place] = cases[place].confidences(fitted)
    quality = judge(traces, np.array([case.success for case in cases]))
    quality.require_skill()
    return fit(cases, helpers), quality


def fit(cases: Sequence[Case], helpers: Sequence[Case]) -> Calibration:
    """`helpers` get a constant of their own, which is then dropped: they succeed more often."""

    def weights(stopping: bool) -> list[float]:
        rows = [
            [*inputs, helps, case.success]
            for helps, own in enumerate([cases, helpers])
            for case in own
            for inputs, stops in case.evidence
            if stops == stopping
        ]
        table, steps = np.array(rows, float).reshape(-1, INPUTS + 2), len(rows) / (len(cases) + len(helpers))
        ridges = np.array([*[_RIDGE * max(1, steps)] * INPUTS, 1])
        *slopes, _, constant = logistic_regression(table[:, :-1], table[:, -1], ridges)
        return [*slopes, constant]

    return Calibration(walking=weights(False), stopping=weights(True))


def judge(traces: Sequence[Doubles], succeeded: Bools) -> Quality:
    """`traces` has each episode's confidence at each of its steps."""
    last, lowest = np.array([each[-1] for each in traces]), np.array([each.min() for each in traces])

    def cost(kept: Bools) -> Cost:
        rest = 100 * succeeded[kept].mean() if kept.any() else None
        return Cost(handed_over=100 * (1 - kept.mean()), success_of_rest=rest)

    failures = np.sort(last[~succeeded])
    below = sum(np.searchsorted(failures, last[succeeded], side).sum() for side in ("left", "right")) / 2
    pairs = len(failures) * succeeded.sum()
    bins = np.minimum((last * BINS).astype(int), BINS - 1)
    return Quality(
        episodes=len(last),
        sr=100 * succeeded.mean(),
        auroc=below / pairs if pairs else None,
        calibration_error=np.abs(np.bincount(bins, last - succeeded)).sum() / len(last),
        thresholds=[
            Threshold(confidence=least, at_end=cost(last >= least), at_any_step=cost(lowest >= least))
            for least in THRESHOLDS
        ],
        false_arrivals=[100 * (failures >= percent / 100).sum() / len(last) for percent in range(101)],
    )


def logistic_regression(inputs: Doubles, outcomes: Doubles, ridges: Doubles) -> list[float]:
    """By Newton's method. One made-up success and one failure keep it short of certainty."""
    middle, spread = (inputs.mean(0), np.maximum(inputs.std(0), 0.05)) if len(inputs) else (0 * ridges, 1)
    design = np.pad((inputs - middle) / spread, ((0, 2), (0, 1)))
    design[:, -1], outcomes = 1, np.append(outcomes, [0, 1])
    penalty, weights = np.diag([*ridges, 0]), np.zeros(len(ridges) + 1)
    for _ in range(25):
        chances = logistic(design @ weights)
        curvature = (design.T * chances * (1 - chances)) @ design + penalty
        weights -= np.linalg.solve(curvature, design.T @ (chances - outcomes) + penalty @ weights)
    slopes = weights[:-1] / spread
    return [*slopes.tolist(), float(weights[-1] - slopes @ middle)]


def as_text(quality: Quality, planned: bool = False) -> str:
    """A plan has one chance, before the first move. A run has a confidence at each step."""

    def line(row: Threshold) -> str:
        cells = [f"{row.confidence:5.1f}"]
        for cost in [row.at_end] if planned else [row.at_end, row.at_any_step]:
            rest = "-" if cost.success_of_rest is None else f"{cost.success_of_rest:.1f}"
            cells.append(f"{cost.handed_over:16.1f}{rest:>16}")
        cells.insert(2, f"{quality.false_arrivals[round(100 * row.confidence)]:18.1f}")
        return "".join(cells)

    when, name = ("Before the first move", "chance") if planned else ("At an episode's end", "confidence")
    costs = f"{'handed over %':>16}{'rest succeed %':>16}"
    return "\n".join(
        [
            f"{quality.episodes:,} episodes, of which {quality.sr:.1f}% succeeded. {when}, the "
            f"{name}'s AUROC is {quality.auroc:.3f}, and its calibration error is "
            f"{quality.calibration_error:.3f}.",
            f"Each was judged by a fit that had not seen it. Asking a person when the {name} is low:",
            "",
            *([] if planned else [f"{'':5}{'at the end':>50}{'at any step':>32}"]),
            f"below{costs}{'false arrivals %':>18}{'' if planned else costs}",
            *map(line, quality.thresholds),
        ]
    )
