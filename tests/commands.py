"""Runs the installed commands as a user would."""

import json
import subprocess
import sys
from pathlib import Path


def command_line(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, **options):
    result = subprocess.run(command_line(name, *arguments), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_json(name, *arguments, **options):
    return json.loads(run(name, *arguments, "--json", **options).stdout)


def refusal(name, *arguments, **options):
    """What a command that must fail says on standard error."""
    result = subprocess.run(command_line(name, *arguments), capture_output=True, text=True, **options)
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr
