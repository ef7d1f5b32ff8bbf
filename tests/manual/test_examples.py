"""Runs each page's examples in order, in a copy of the demo's folder. docs/development.md has the rules."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.isolation import ISOLATED, require_isolation
from tests.manual.pages import PAGES, ROOT

# A block that needs any other program, such as docker or pip, is not for the demo's folder.
RUNNABLE = re.compile(r"vlnse.*|python|torchrun|cat|cd|cp|echo|export|grep|head|kill|ln|ls|mkdir|mv|rm|tail")
# These pages train, or start torch many times, so `make test` leaves them to `make test-all`.
SLOW = {"architectures", "int8", "python", "recordings", "reverie", "search", "training"}
NOT_RUN = {
    "paper": "it needs R2R, and days of training",
    "performance": "it times full-size members",
    "robot": "tests/robot/test_guide.py runs it, in a simulated building",
    "study": "it needs R2R",
}

# A reader keeps a server running in another terminal, and ends it before starting the next.
PRELUDE = """
set -eo pipefail
vlnse-server() {
    if [ -n "$pid" ]; then kill "$pid"; wait "$pid"; fi
    : > .server.log
    command vlnse-server "$@" 2> >(tee .server.log >&2) &
    pid=$!
    until grep -q '"ready"' .server.log; do kill -0 "$pid"; sleep 0.1; done
}
"""


def steps_of(page):
    """Shell code for each block that runs."""
    steps, serving = [], False
    for block in page.blocks:
        kind, _, detail = block.mark.partition(": ")
        assert not block.mark or (kind in ("not run", "file") and detail), f"{page}:{block.line}: bad mark"
        if kind == "file":
            steps.append(f"mkdir -p {Path(detail).parent}; printf %s {shlex.quote(block.text)} > {detail}")
        elif not kind and block.language in ("sh", "python"):
            programs = [words[0] for words in block.commands]
            if not all(map(RUNNABLE.fullmatch, programs)):
                continue
            if not serving and "vlnse-server" not in programs and ":50051" in block.text:
                steps.append("vlnse-server --bundle best.bundle")
            serving |= "vlnse-server" in programs or ":50051" in block.text
            code = block.text if block.language == "sh" else f"python -c {shlex.quote(block.text)}"
            code = re.sub(r" &( +#.*)?$", "", code, flags=re.MULTILINE)  # PRELUDE does that
            steps.append(f"echo '== {page}:{block.line}'\n{code}")
    return steps


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.path.stem in SLOW else [], id=str(page))
        for page in PAGES
        if page.path.stem not in NOT_RUN and steps_of(page)
    ],
)
def test_the_examples_run(page, demo, tmp_path):
    require_isolation()
    folder = shutil.copytree(demo["folder"], tmp_path / "demo")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "VLNSE": str(ROOT)}
    command = [*ISOLATED, "bash", "-c", "\n".join([PRELUDE, *steps_of(page)])]
    shell = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        assert shell.wait() == 0, "the last block in the output failed"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # its server too
