"""Runs commands side by side, a core each, and remembers the finished ones so that a study can resume."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from vlnse.base.errors import InputError
from vlnse.base.files import read_json, write_json
from vlnse.base.terminal import note


class Job(NamedTuple):
    name: str
    command: Sequence[object]  # starts with the name of one of our programs
    needs: Sequence[str] = ()
    finding: str | None = None  # the pattern of an error that is a result of the study, and does not stop it


def run_all(jobs: Sequence[Job], logs: Path, workers: int) -> None:
    """Earlier jobs go first, among those whose needs are met."""
    waiting, done = list(jobs), set[str]()
    running: dict[Future[None], str] = {}
    with ThreadPoolExecutor(workers) as pool:
        while waiting or running:
            for job in [job for job in waiting if done.issuperset(job.needs)][: workers - len(running)]:
                waiting.remove(job)
                running[pool.submit(run, job, logs)] = job.name
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                done.add(running.pop(future))


def run(job: Job, logs: Path) -> None:
    program, *arguments = command = list(map(str, job.command))
    record, log = logs / f"{job.name}.json", logs / f"{job.name}.log"
    if record.exists() and read_json(record)["command"] == command:
        return
    note(shlex.join(command))
    logs.mkdir(parents=True, exist_ok=True)
    with log.open("w") as errors:
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)  # the CPU's time does not depend on what else is running
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not (job.finding and re.search(job.finding, log.read_text())):
        raise InputError(f"{job.name} failed. {log} ends:\n{log.read_text()[-1000:]}")
    write_json(record, {"command": command, "cpu_seconds": usage.ru_utime + usage.ru_stime, "output": output})


def record_of(name: str, logs: Path) -> dict[str, Any]:
    return dict(read_json(logs / f"{name}.json"))
