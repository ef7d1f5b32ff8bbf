from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vlnse.base.errors import InputError
from vlnse.base.terminal import note, print_json, progress
from vlnse.cli.options import (
    AsJson,
    Data,
    Device,
    DropLogits,
    Features,
    FeaturesName,
    Language,
    Objects,
    SplitName,
)

if TYPE_CHECKING:
    from vlnse.planning.planner import Planner


def command(
    data: Data,
    features_file: Features,
    split_name: SplitName,
    ensemble: Annotated[Path | None, Option(help="An ensemble file, run by torch.")] = None,
    bundle: Annotated[Path | None, Option(help="A bundle, run by ONNX Runtime.")] = None,
    server: Annotated[str | None, Option(help="A server's address, such as localhost:50051.")] = None,
    out: Annotated[
        Path | None, Option(help="Write the trajectories here, in the leaderboard's format.")
    ] = None,
    per_episode: Annotated[
        Path | None, Option(help="Write each episode's metrics and last confidence here, as JSON Lines.")
    ] = None,
    plan: Annotated[
        bool, Option("--plan", help="Choose the destination before moving, as in a known building.")
    ] = False,
    no_speaker: Annotated[
        bool, Option("--no-speaker", help="With --plan: leave out the ensemble's speaker.")
    ] = False,
    no_revisit: Annotated[bool, Option("--no-revisit", help="Never move to a visited viewpoint.")] = False,
    model: Annotated[str | None, Option(help="Which of that server's bundles, by its name.")] = None,
    concurrency: Annotated[int, Option(min=1, help="Episodes open at once on a server.")] = 64,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    objects: Objects = None,
    language: Language = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Walk a split under an ensemble, and print its metrics."""
    from vlnse.evaluation.local import evaluate
    from vlnse.evaluation.planned import evaluate_plans
    from vlnse.evaluation.walks import PLANNED_LABEL, Evaluation, check_per_episode_output
    from vlnse.world.features import features_for
    from vlnse.world.metrics import print_metrics
    from vlnse.world.splits import NO_MIDSTOP, load_split
    from vlnse.world.trajectories import check_trajectories_output

    if sum(source is not None for source in (ensemble, bundle, server)) != 1:
        raise InputError("Give exactly one of --ensemble, --bundle and --server.")
    if plan and no_revisit:
        raise InputError("A plan never comes back to a viewpoint. Omit --no-revisit.")
    if no_speaker and (server or not plan):
        raise InputError("--no-speaker goes with --plan, and with --ensemble or --bundle.")
    if model and server is None:
        raise InputError("--model names one of a server's bundles, so it goes with --server.")
    split = load_split(data, split_name, language, objects=objects)
    if not split.has_goals and out is None:
        out = Path(f"submission_{split.name.replace(':', '_')}.json")
        if out.exists():
            raise InputError(f"{out} exists. Say with --out where the submission should go.")
    if out is not None:
        check_trajectories_output(out)
    if per_episode is not None:
        check_per_episode_output(per_episode, inputs=[out] if out else [])
    if split.has_midstops:
        note(f"{split.name} is R2R-Back. {NO_MIDSTOP}")

    walk: Callable[..., Evaluation]
    if server is not None:
        from vlnse.evaluation.remote import RemoteEnsemble
        from vlnse_client.tuning import tune_for_messages

        tune_for_messages()
        remote = RemoteEnsemble(server, model)
        wanted, walk = remote.features, partial(remote.evaluate, no_revisit=no_revisit)
        walk = partial(remote.evaluate_plans if plan else walk, concurrency=concurrency)
    else:
        planner = _load(ensemble, bundle, device, plan)
        wanted = planner.ensemble.spec.features
        if plan:
            walk = partial(evaluate_plans, replace(planner, speaker=None) if no_speaker else planner)
        else:
            walk = partial(evaluate, planner.ensemble, no_revisit=no_revisit)
    features = features_for(
        wanted, features_file, split, name=features_name, drop_logits=drop_logits, objects=objects
    )
    with progress(split.name, len(split.episodes)) as advance:
        evaluation = walk(split, features, advance=advance)

    if evaluation.truncated:
        note(
            f"{evaluation.truncated} of {len(split.episodes)} instructions were too long, and lost their end."
        )
    if evaluation.unfamiliar:
        note(
            f"A server would refuse {evaluation.unfamiliar} of the instructions, as the members know too "
            "few of their words. They were walked all the same."
        )
    if per_episode is not None:
        evaluation.write_per_episode(per_episode)
    if out is not None:
        evaluation.write_trajectories(out)
        note(
            f"Wrote {out}." if split.has_goals else f"{split.name} has no goals, so no metrics. Submit {out}."
        )
    if plan and None in evaluation.confidences:
        note("These plans have no chances and a default ranking. `vlnse calibrate --plan` fits both.")
    if plan and not as_json:
        print(PLANNED_LABEL)
    if as_json:
        metrics = evaluation.metrics() if split.has_goals else {"episodes": len(split.episodes)}
        counts = {"truncated": evaluation.truncated, "unfamiliar": evaluation.unfamiliar}
        print_json(evaluation.setting | metrics | counts)
    elif split.has_goals:
        print_metrics(evaluation.metrics())


def _load(ensemble: Path | None, bundle: Path | None, device: str, plan: bool) -> "Planner":
    """Unless `plan`, only its members are loaded."""
    from vlnse.planning.planner import Planner

    if bundle is not None:
        from vlnse.bundle.loading import load_bundle
        from vlnse.bundle.planning import open_planner
        from vlnse.runtimes.ort import silence_log

        silence_log()
        loaded = load_bundle(bundle, device)
        return open_planner(loaded) if plan else Planner(loaded.ensemble)
    from vlnse.base.devices import choose_device
    from vlnse.bundle.stacking import device_ensemble
    from vlnse.members.ensemble_file import read_ensemble_file
    from vlnse.members.loading import load_members
    from vlnse.speaker.planning import torch_planner

    assert ensemble is not None
    file, chosen = read_ensemble_file(ensemble), choose_device(device)
    calibration = None if plan else file.valid_calibration()
    engine = device_ensemble(load_members(file.members), file.vote, chosen, calibration)
    return torch_planner(file, engine, chosen) if plan else Planner(engine)
