"""Results, as one line of JSON each."""

import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def show(row: Row) -> Row:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
    print(json.dumps(rounded), flush=True)
    return row


def time_peer(command: str, device: str = "cpu") -> list[Row]:
    """For a GPU, the command must be a Python, its script, and the script's arguments."""
    words = shlex.split(command)
    if device != "cpu":
        words[1:1] = [str(Path(__file__).with_name("peer_on_device.py")), device]
    output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
