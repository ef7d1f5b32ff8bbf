"""TensorBoard logs, written in step with training: a background writer would hang on a full disk."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Board:
    def __init__(self, folder: Path, first_iteration: int):
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}"
        self._write(Event(file_version="brain.Event:2"))
        # Tells TensorBoard to forget what an interrupted attempt logged from here on.
        self._write(Event(step=first_iteration, session_log=SessionLog(status=SessionLog.START)))

    def log(self, iteration: int, group: str, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in values.items()]
        self._write(Event(step=iteration, summary=Summary(value=scalars)))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
