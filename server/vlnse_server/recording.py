"""`--record`: its settings, and what the server says when recordings are lost."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.recordings.folder import Folder
from vlnse.recordings.writer import Recorder
from vlnse_client.security import switch_position
from vlnse_server.logs import log
from vlnse_server.memory import MB
from vlnse_server.metrics import Metrics

QUIET_SECONDS = 60.0  # between two lines about lost recordings


@dataclass(frozen=True)
class Recording:
    folder: Path
    max_mb: int
    pictures: bool

    def start(self, metrics: Metrics, workers: int) -> Recorder:
        logged_at = -math.inf

        def on_loss(cause: str, reason: str) -> None:
            nonlocal logged_at
            metrics.recordings_lost[cause].inc()
            if time.monotonic() > logged_at + QUIET_SECONDS:
                logged_at = time.monotonic()
                log("recording_lost", logging.WARNING, cause=cause, reason=reason)

        try:
            return Recorder(Folder(self.folder, self.max_mb * MB, workers), self.pictures, on_loss)
        except OSError as error:
            raise InputError(
                f"Cannot record into {self.folder}: {error.strerror}. Give --record a folder that this user "
                "may write to."
            ) from None


def recording_into(folder: str | None, max_mb: int, pictures: bool) -> Recording | None:
    """People take `--record` for a switch, and a folder called "off" must not fill with what robots saw."""
    position = switch_position(folder)
    if position:
        raise InputError(
            f"--record and VLNSE_RECORD name the folder to record into, and {folder!r} is not taken for one. "
            "Give a path, such as ./recordings."
        )
    if folder and position is None:
        return Recording(Path(folder), max_mb, pictures)
    if pictures:
        raise InputError("--record-pictures needs --record, which names the folder.")
    return None
