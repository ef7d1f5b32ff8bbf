from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vlnse.base.errors import InputError
from vlnse.base.terminal import note, print_json, progress
from vlnse.cli.options import (
    AsJson,
    Device,
    DropLogits,
    FeaturesName,
    Language,
    Objects,
    OptionalData,
    OptionalFeatures,
    Recorded,
    RecordedModel,
)


def command(
    ensemble: Annotated[Path, Option(help="The ensemble file, in which the calibration is stored.")],
    data: OptionalData = None,
    features_file: OptionalFeatures = None,
    split_names: Annotated[
        list[str] | None,
        Option("--split", help="A name or a file; repeatable, as for val_unseen and val_seen."),
    ] = None,
    recordings: Recorded = None,
    model: RecordedModel = None,
    outcomes: Annotated[
        Path | None, Option(help="For --recordings: a CSV file with the columns id and success (1 or 0).")
    ] = None,
    plan: Annotated[
        bool, Option("--plan", help="Fit how a plan ranks its destinations, and their chances, instead.")
    ] = False,
    features_name: FeaturesName = None,
    drop_logits: DropLogits = False,
    objects: Objects = None,
    language: Language = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Fit the probability that an episode ends in success, and show what each threshold on it costs."""
    given = [bool(each) for each in (data, features_file, split_names, recordings, outcomes)]
    if given not in ([True] * 3 + [False] * 2, [False] * 3 + [True] * 2):
        raise InputError("Give either --data, --features and --split, or --recordings and --outcomes.")
    if plan and recordings:
        raise InputError("Recordings hold single runs. With --plan, give --data, --features and --split.")
    from vlnse.base.devices import choose_device
    from vlnse.bundle.stacking import device_ensemble
    from vlnse.evaluation import calibration
    from vlnse.evaluation.planned import calibrate_plans, plan_cases
    from vlnse.evaluation.recorded import read_outcomes, recorded_cases
    from vlnse.evaluation.walks import PLANNED, PLANNED_LABEL
    from vlnse.members.ensemble_file import (
        StoredCalibration,
        StoredPlanCalibration,
        read_ensemble_file,
        store_calibration,
    )
    from vlnse.members.loading import load_members
    from vlnse.recordings.episodes import Recordings
    from vlnse.speaker.planning import speaker_digest, torch_planner
    from vlnse.world.features import features_for
    from vlnse.world.routes import routes_of
    from vlnse.world.splits import load_split

    file = read_ensemble_file(ensemble)
    members, key = load_members(file.members), file.key()
    chosen, cases = choose_device(device), list[Any]()
    engine = device_ensemble(members, file.vote, chosen, None if plan else calibration.UNDECIDED)
    gather: Callable[..., list[Any]] = partial(calibration.walk_cases, engine)
    if plan:
        speaker, unfitted = speaker_digest(file), file.model_copy(update={"plan_calibration": None})
        gather = partial(plan_cases, torch_planner(unfitted, engine, chosen))
    if recordings and outcomes:
        succeeded, recorded = read_outcomes(outcomes), Recordings(recordings).of_model(model, ensemble)
        cases, fitted_on = recorded_cases(engine, recorded, succeeded), recorded.name
    else:
        assert data and features_file and split_names
        splits = [load_split(data, name, language, objects=objects) for name in split_names]
        scans = [scan for split in splits for scan in split.scans]
        if len(set(scans)) < len(scans):
            raise InputError(
                "These splits share a building, so its episodes could be judged by their own fit."
            )
        for split in splits:
            split.require_winnable()
        features = features_for(
            engine.spec.features,
            features_file,
            *splits,
            name=features_name,
            drop_logits=drop_logits,
            objects=objects,
        )
        trained_on = {scan for member in members for scan in member.history.trained_on or ()}
        fitted_on = " and ".join(split.name for split in splits)
        for split in splits:
            with progress(split.name, len(split.episodes)) as advance:
                cases += gather(split, features, trained_on, advance)
        if trained_on.issuperset(scans):
            note("The members were trained in these buildings, so in others the confidence will be too high.")
        elif familiar := sum(case.familiar for case in cases):
            note(
                f"{familiar:,} episodes are in buildings where the members were trained. They help to weigh "
                "the signs. The confidence's level, and the figures below, are those of the other buildings."
            )
        if len(scans) == 1:
            used = [member.history.routes_in(scans[0]) for member in members]
            fresh = all(each is not None and each.isdisjoint(routes_of(splits[0].episodes)) for each in used)
            known = "No member was trained" if fresh else "Members may have been trained"
            note(
                f"In one building, only routes are held out of each fit. {known} or selected on these routes."
            )
    weights, quality = calibrate_plans(cases) if plan else calibration.calibrate(cases)
    fit: dict[str, Any] = {
        "members": key,
        "weights": weights,
        "fitted_on": fitted_on,
        "quality": quality.model_dump(),
    }
    store_calibration(
        ensemble, StoredPlanCalibration(**fit, speaker=speaker) if plan else StoredCalibration(**fit)
    )

    if as_json:
        return print_json((PLANNED if plan else {}) | quality.model_dump())
    if plan:
        print(PLANNED_LABEL)
    print(f"{calibration.as_text(quality, plan)}\n\nStored it in {ensemble}. Export that again to serve it.")
