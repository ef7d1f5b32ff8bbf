"""Finding out before training, and not after it, that a user's own architecture cannot be exported."""

import subprocess
import sys
import tempfile
from pathlib import Path

from vlnse.base.files import write_json
from vlnse.members.member import Member
from vlnse.members.snapshot import SUFFIX, save_snapshot
from vlnse.models.registry import BUILT_IN


def why_not_exportable(member: Member) -> str | None:
    """It runs the real command, on the untrained weights."""
    if type(member.policy) in BUILT_IN:
        return None
    with tempfile.TemporaryDirectory() as folder:
        save_snapshot(Path(folder, name := member.policy.arch + SUFFIX), member)
        write_json(ensemble := Path(folder, "trial.json"), {"members": [name]})
        command = [sys.executable, "-m", "vlnse_export", "--ensemble", str(ensemble), "--no-encoder"]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    _, marked, message = result.stderr.partition("error: ")
    return (message if marked else result.stderr.strip().rpartition("\n")[2]).strip()
