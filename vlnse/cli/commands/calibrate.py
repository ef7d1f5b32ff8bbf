from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.terminal import note, print_json, progress
from vlnse.cli.options import AsJson, Data, Device, Features, FeaturesName, Language, SplitName


def command(
    ensemble: Annotated[Path, Option(help="The ensemble file, in which the calibration is stored.")],
    data: Data,
    features_file: Features,
    split_name: SplitName,
    features_name: FeaturesName = None,
    language: Language = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Fit the probability that an episode ends in success, and show what each threshold on it costs."""
    from vlnse.base.devices import choose_device
    from vlnse.evaluation import calibration
    from vlnse.members.ensemble_file import StoredCalibration, read_ensemble_file, store_calibration
    from vlnse.members.loading import load_members
    from vlnse.runtimes.choice import torch_ensemble
    from vlnse.world.features import open_features
    from vlnse.world.routes import routes_of
    from vlnse.world.splits import load_split

    split, file = load_split(data, split_name, language), read_ensemble_file(ensemble)
    split.require_winnable()
    members, key = load_members(file.members), file.key()
    engine = torch_ensemble(members, file.vote, choose_device(device), calibration=calibration.UNDECIDED)
    features = open_features(features_file, name=features_name, width=engine.spec.features.width)
    with progress(split.name, len(split.episodes)) as advance:
        weights, quality = calibration.calibrate(calibration.walk_cases(engine, split, features, advance))
    stored = StoredCalibration(
        members=key, weights=weights, fitted_on=split.name, quality=quality.model_dump()
    )
    store_calibration(ensemble, stored)

    if any(set(member.history.trained_on or ()) & set(split.scans) for member in members):
        note("The members were trained in these buildings, so in others the confidence will be too high.")
    if len(split.scans) == 1:
        used = [member.history.routes_in(split.scans[0]) for member in members]
        fresh = all(routes is not None and routes.isdisjoint(routes_of(split.episodes)) for routes in used)
        known = "No member was trained" if fresh else "Members may have been trained"
        note(f"In one building, only routes are held out of each fit. {known} or selected on these routes.")
    if as_json:
        print_json(quality.model_dump())
    else:
        print(f"{calibration.as_text(quality)}\n\nStored it in {ensemble}. Export that again to serve it.")
