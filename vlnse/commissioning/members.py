"""A site's own small ensemble, which navigates step by step and has a say in where a described route ends."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import h5py

from vlnse.base.files import atomic, write_json
from vlnse.site.routes import write_routes
from vlnse.understanding.layout import Layout

MEMBERS = 3  # the robot takes their disagreement as a sign of trouble
ITERATIONS = 400


def with_borrowed_views(views: Path, layout: Layout, out: Path) -> Path:
    """A waypoint that has no photos, such as a place that was just added, gets those of the nearest."""
    keys = [f"{layout.site.scan}_{id}" for id in layout.ids]
    with h5py.File(views, "r") as file:
        has = set(file)
    if has.issuperset(keys):
        return views
    with atomic(out) as draft:
        shutil.copyfile(views, draft)
        with h5py.File(draft, "a") as file:
            for key, position in zip(keys, layout.positions, strict=True):
                if key not in has:
                    file[key] = file[
                        next(keys[n] for n in layout.gaps(*position).argsort() if keys[n] in has)
                    ]
    return out


def train_members(
    site: Path, views: Path, landmarks: Mapping[str, str], work: Path, out: Path, iterations: int, device: str
) -> None:
    """`landmarks` has what the survey saw, by waypoint. A stopped run goes on from `work`."""
    from vlnse.base.distributed import Group
    from vlnse.training.config import resolve_config
    from vlnse.training.setup import set_up
    from vlnse.training.trainer import train
    from vlnse_export.bundling import export_ensemble

    routes, group = write_routes(site, work, landmarks=landmarks), Group()
    splits = {f"{name}_split": str(routes[name].file.resolve()) for name in ("train", "val")}
    config = resolve_config({"arch": "prevalent", "preset": "quick", "iterations": iterations, **splits})
    snapshots = train(set_up(config, site, views), work / "run", group.device(device), group)
    write_json(work / "members.json", {"members": [str(each.resolve()) for each in snapshots[-MEMBERS:]]})
    export_ensemble(work / "members.json", out)
