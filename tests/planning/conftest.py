import json
from types import SimpleNamespace

import pytest

from tests.commands import run, run_json
from tests.members import make_member
from vlnse.members.snapshot import save_snapshot


@pytest.fixture(scope="session")
def planning(world, tmp_path_factory):
    """Untrained members, so that only their speaker knows the way: calibrated, and exported with --plan."""
    folder, inputs = tmp_path_factory.mktemp("planning"), ("--data", world.data, "--features", world.features)
    run("vlnse", "speaker", *inputs, "--preset", "tiny", "--iterations", 300, "--out", folder / "speaker")
    for seed, arch in enumerate(["prevalent", "hamt"]):
        save_snapshot(folder / f"{arch}.safetensors", make_member(arch, seed=seed, max_moves=3))
    ensemble = folder / "best.json"
    ensemble.write_text(
        json.dumps({"members": ["prevalent.safetensors", "hamt.safetensors"], "speaker": "speaker"})
    )
    quality = run_json(
        "vlnse", "calibrate", "--plan", "--ensemble", ensemble, *inputs, "--split", "val_unseen:a"
    )
    run("vlnse-export", "--plan", "--ensemble", ensemble, *inputs, "--split", "val_unseen:b")
    return SimpleNamespace(ensemble=ensemble, bundle=folder / "best.bundle", inputs=inputs, quality=quality)
