from pathlib import Path
from typing import Annotated

from typer import Argument

from vlnse.base.terminal import note, print_json
from vlnse.cli.options import AsJson, Data, Language, SplitName


def command(
    trajectories: Annotated[Path, Argument(help="A JSON list of instr_id and trajectory.")],
    data: Data,
    split_name: SplitName,
    language: Language = None,
    as_json: AsJson = False,
) -> None:
    """Check a trajectory file as the leaderboard does, and print its metrics."""
    from vlnse.world.metrics import print_metrics
    from vlnse.world.splits import load_split
    from vlnse.world.trajectories import score_trajectories

    split = load_split(data, split_name, language)
    metrics = score_trajectories(trajectories, split)
    total = len(split.episodes)
    if partial := metrics["episodes"] < total:
        # Beside the table, so that a saved table cannot pass for the whole split's.
        (note if as_json else print)(
            f"PARTIAL RESULT: the file covers only {metrics['episodes']:,} of the {total:,} episodes of "
            f"{split.name}. These metrics are not comparable with results on the whole split."
        )
    if as_json:
        print_json({**metrics, "partial": partial, "split_episodes": total})
    else:
        print_metrics(metrics)
