"""Results, as one line of JSON each."""

import json
import shlex
import subprocess
from typing import Any

Row = dict[str, Any]


def show(row: Row) -> Row:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
    print(json.dumps(rounded), flush=True)
    return row


def time_peer(command: str) -> list[Row]:
    output = subprocess.run(shlex.split(command), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
