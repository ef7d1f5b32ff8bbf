"""A thread of gloo's that is left at exit now and then aborts a finished run."""

import sys

import pytest

from tests.commands import run

SCRIPT = """
from pathlib import Path
import torch
from vlnse.base.distributed import process_group

def gloo_threads():
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    return [name for name in names if "gloo" in name]

with process_group() as group:
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    assert group.gather(group.rank) == [0, 1]
    assert gloo_threads()
assert not gloo_threads(), gloo_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_outlives_the_group(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    run("torchrun", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1", script)
