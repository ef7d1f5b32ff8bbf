"""Walks a split with an ensemble and with each of its members, and gathers a report's numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vlnse.base.terminal import progress
from vlnse.bundle.stacking import device_ensemble
from vlnse.ensemble.action_space import Decision
from vlnse.ensemble.engine import Outcome
from vlnse.members.member import Member
from vlnse.report import episodes, outcomes
from vlnse.report.line import possible_ends, trace_line
from vlnse.report.record import Agent, Comparison, Report
from vlnse.report.subject import Subject
from vlnse.report.walked import Walked, Watcher, walk_split
from vlnse.search.comparison import paired_gain, why_not_held_out
from vlnse.world.features import ViewFeatures
from vlnse.world.splits import Split


@dataclass(frozen=True, kw_only=True)
class Options:
    episodes: int = 300  # sampled for the viewer
    episode_ids: Sequence[str] = ()  # shown as well
    line_points: int = 5
    between: tuple[int, int] | None = None


def study(
    subject: Subject, split: Split, features: ViewFeatures, device: torch.device, options: Options
) -> Report:
    split.require_winnable()
    members, file = subject.members, subject.file
    shown = episodes.places_of(split, options.episode_ids)
    pairs = possible_ends(members, [Path(entry.path) for entry in file.members], options.between)
    points = options.line_points if pairs else 0
    everyone, calibration = subject.members_and_single, file.valid_calibration()

    with progress(split.name, (len(everyone) + len(members) + points) * len(split.episodes)) as advance:

        def walk(name: str, team: Sequence[Member], watch: Watcher | None = None) -> Walked:
            engine = device_ensemble(team, file.vote, device, calibration if watch else None)
            return walk_split(name, engine, split, features, lambda count: advance(count * len(team)), watch)

        singles = [walk(member.name, [member]) for member in everyone]
        alone = singles[: len(members)]
        succeeded = np.array([each.succeeded for each in alone])
        steps: dict[int, list[episodes.Step]] = {
            place: [] for place in shown | episodes.sample(outcomes.differ(succeeded), options.episodes)
        }
        meter = outcomes.LikenessMeter(len(members))
        together = walk(subject.name, members, partial(_watch, split, meter, steps))
        metrics = [each.metrics for each in alone]
        line = (
            trace_line(members, metrics, pairs, points, lambda each: walk("", [each]).metrics)
            if points
            else None
        )

    long_moves = outcomes.long_moves(split, max(member.spec.max_moves for member in members))
    return Report(
        split=split.name,
        vote=file.vote,
        ensemble=_agent(together, long_moves),
        members=[_agent(each, long_moves) for each in alone],
        comparison=_compare(subject, split, together, singles, long_moves),
        differences=outcomes.differences(split, succeeded),
        failure_overlap=outcomes.overlaps(succeeded, together.succeeded),
        buildings=outcomes.buildings(split, succeeded, together.succeeded),
        long_moves=long_moves,
        likeness=meter.result(),
        line=line,
        search=subject.table,
        viewer=episodes.viewer(split, steps, [*alone, together]),
    )


def _watch(
    split: Split,
    meter: outcomes.LikenessMeter,
    steps: dict[int, list[episodes.Step]],
    place: int,
    outcome: Outcome,
    decision: Decision,
) -> None:
    meter.add(outcome)
    if place in steps:
        graph = split.graphs[split.episodes[place].scan]
        steps[place].append(episodes.step_of(outcome, decision, graph, steps[place]))


def _agent(walked: Walked, long_moves: int) -> Agent:
    return Agent(
        name=walked.name,
        metrics=walked.metrics,
        long_navigations=outcomes.long_navigations(walked.moves, walked.succeeded, long_moves),
        truncated=walked.evaluation.truncated,
    )


def _compare(
    subject: Subject, split: Split, together: Walked, singles: Sequence[Walked], long_moves: int
) -> Comparison:
    selection = subject.provenance.selection if subject.provenance else None
    if selection and subject.single is not None:
        place, chosen_on = subject.single, selection.split
    else:
        place = max(
            range(len(singles)), key=lambda each: (singles[each].metrics["sr"], singles[each].metrics["spl"])
        )
        chosen_on = split.name
    histories = [(member.name, member.history) for member in subject.members_and_single]
    caveat = why_not_held_out(split.scans, subject.file.chosen_on, histories)
    if caveat is None and subject.single is None:
        caveat = "the single member was chosen on these buildings"
    return Comparison(
        single=_agent(singles[place], long_moves),
        member=place if place < len(subject.members) else None,
        chosen_on=chosen_on,
        gain=paired_gain(split, together.scores, singles[place].scores),
        held_out=caveat is None,
        caveat=caveat,
    )
