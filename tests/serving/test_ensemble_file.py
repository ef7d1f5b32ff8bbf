import numpy as np
import pytest

from tests.commands import refusal
from tests.core.authors import write_ensemble, write_member
from tests.servers import serving
from tests.serving.episodes import expected_scores, make_script, play, reload
from vlnse.runtimes.choice import torch_ensemble
from vlnse_client import Client


def test_an_ensemble_file_is_served_and_reloaded(tmp_path, device):
    members, entries = zip(
        *(write_member(tmp_path, name=f"m{seed}", seed=seed) for seed in range(3)), strict=True
    )
    script = make_script(0)

    def check(count):
        expected = expected_scores(torch_ensemble(members[:count]), script)
        np.testing.assert_allclose(
            np.hstack([d.scores for d in play(client, script)]), np.hstack(expected), atol=1e-4
        )

    with (
        serving(write_ensemble(tmp_path, *entries[:2]), "--device", device) as server,
        Client(server.address) as client,
    ):
        assert client.describe().provider.startswith(f"torch {device}")
        check(2)
        assert reload(server)["result"] == "unchanged"
        write_ensemble(tmp_path, *entries)
        assert reload(server)["result"] == "loaded"
        (tmp_path / "m0").write_bytes(b"half a checkpoint")
        assert reload(server)["result"] == "failed"
        check(3)
    assert all(line.startswith("{") for line in server.lines)
    assert server.events("assumed")[0]["member"] == "m0"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "exactly one of"),
        ("--bundle a --ensemble b", "exactly one of"),
        ("--bundle a --precision fp16", "chosen at export"),
        ("--ensemble best.json --precision fp16 --device cpu", "needs a GPU"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, flags, cause):
    write_ensemble(tmp_path, write_member(tmp_path)[1])
    assert cause in refusal("vlnse-server", "--port", 0, *flags.split(), cwd=tmp_path, timeout=120)
