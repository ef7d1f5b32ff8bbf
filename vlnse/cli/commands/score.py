from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from vlnse.base.terminal import note, print_json
from vlnse.cli.options import AsJson, Data, Language, SplitName


def command(
    trajectories: Annotated[Path, Argument(help="Walks, as a JSON list or JSON Lines.")],
    data: Data,
    split_name: SplitName,
    out: Annotated[Path | None, Option(help="Write the walks here, in the leaderboard's format.")] = None,
    language: Language = None,
    as_json: AsJson = False,
) -> None:
    """Check walks, say whether the leaderboard would take them, and print their metrics.

    A test split has no metrics. There the exit status is 0 only if the file, or --out, can be submitted.
    """
    from vlnse.world.metrics import print_metrics
    from vlnse.world.splits import load_split
    from vlnse.world.trajectories import check_trajectories_output, names_objects, read_submission

    split = load_split(data, split_name, language, keep_blank=True, objects=names_objects(trajectories))
    submission = read_submission(trajectories, split)
    count, total = len(submission.walks), len(split.episodes)
    coverage = f"{count:,} of the {total:,} episodes of {split.name}"
    if out:
        check_trajectories_output(out, inputs=[trajectories])
        submission.write(out)
        note(f"Wrote {out}, in the leaderboard's format.")
    faults = [f"it covers only {coverage}"] if count < total else []
    if submission.form_fault and not out:
        faults.append(f"{submission.form_fault}. --out FILE writes the form that it accepts")
    verdict = "REVERIE's leaderboard would misread or" if split.seeks_objects else "R2R's leaderboard would"
    for fault in faults:
        note(f"{verdict} refuse {out or trajectories}: {fault}.")
    if split.has_midstops and not submission.midstops:
        note('These are R2R-Back episodes, which fail without a "midstop" in their trajectories.')

    metrics = submission.metrics() if split.has_goals else {"episodes": count}
    if split.has_goals and count < total:
        # Beside the table, so that a saved table cannot pass for the whole split's.
        (note if as_json else print)(
            f"PARTIAL RESULT: the file covers only {coverage}. These metrics are not comparable with "
            "results on the whole split."
        )
    if as_json:
        print_json(
            metrics | {"partial": count < total, "split_episodes": total, "leaderboard_faults": faults}
        )
    elif split.has_goals:
        print_metrics(metrics)
    elif not faults:
        print(f"{out or trajectories} is a valid submission of {coverage}, which has no goals to score.")
    if faults and not split.has_goals:
        raise Exit(1)
