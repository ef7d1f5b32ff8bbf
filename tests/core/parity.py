"""What the tests against the authors' recorded scores share."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.commands import run
from tests.core.authors import write_ensemble
from tests.servers import serving
from vlnse.world.splits import load_split


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextmanager
def seeded_inputs(reference, folder, *flags):
    subprocess.run([sys.executable, reference / "parity" / "make_inputs.py", folder, *flags], check=True)
    yield folder
    shutil.rmtree(folder)  # gigabytes


def served(folder, *entries, **fields):
    run("vlnse-export", "--ensemble", write_ensemble(folder, *entries, **fields))
    return serving(folder / "best.bundle")


def write_episodes(reference, recorded, path):
    """A split of the val_unseen episodes that were recorded."""
    by_id = {episode.id: episode for episode in load_split(reference / "r2r", "val_unseen").episodes}
    fields = ("path_id", "scan", "path", "heading", "instruction")
    chosen = [
        {"instr_id": line["instr_id"], **{f: getattr(by_id[line["instr_id"]], f) for f in fields}}
        for line in recorded
    ]
    path.write_text(json.dumps(chosen))
    return path
