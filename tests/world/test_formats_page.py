import re
from pathlib import Path

from vlnse.world.splits import load_split
from vlnse.world.trajectories import score_trajectories


def test_the_manuals_example_building_works_as_written(tmp_path):
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    (tmp_path / "connectivity").mkdir()
    names = ["connectivity/lab_connectivity.json", "R2R_office.json", "trajectories.json"]
    for name, example in zip(names, re.findall(r"```json(.*?)```", page, re.DOTALL), strict=True):
        (tmp_path / name).write_text(example)
    metrics = score_trajectories(tmp_path / "trajectories.json", load_split(tmp_path, "office"))
    assert (metrics["tl"], metrics["spl"]) == (5.5, 100)
