"""One JSON object a line, on standard error. Never give it an instruction, features or a token.

A thread does the writing, so a slow or unread log costs lines, and never holds up an episode.
"""

import atexit
import json
import logging
import os
import select
import sys
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Thread

MAX_WAITING = 10_000  # lines
PAUSE_SECONDS = 0.01  # after a write, so that a busy server's lines share the next


class _Log(logging.Handler):
    """As a handler, it takes other libraries' warnings too."""

    def __init__(self) -> None:
        super().__init__()
        self.least_level = logging.INFO
        self.everywhere: dict[str, object] = {}
        self._lines, self._dropped, self._filled = deque[bytes](), 0, Event()

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.getMessage(), record.levelno, record.exc_info[1] if record.exc_info else None, {})

    def add(self, event: str, level: int, error: BaseException | None, fields: dict[str, object]) -> None:
        if len(self._lines) >= MAX_WAITING:
            self._dropped += 1
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "level": logging.getLevelName(level).lower(),
            "event": event,
            **fields,
            **self.everywhere,
        }
        if error:  # where, but not what: an exception's message may quote its input
            frames = traceback.extract_tb(error.__traceback__)
            line["exception"] = type(error).__name__
            line["at"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        self._lines.append(f"{json.dumps(line)}\n".encode())
        if not self._filled.is_set():
            self._filled.set()

    def write_forever(self) -> None:
        while self._filled.wait():
            self._filled.clear()
            while self._lines:
                self._write_some()
            if dropped := self._dropped:
                self._dropped -= dropped
                log("log_lines_lost", logging.WARNING, lines=dropped)
            time.sleep(PAUSE_SECONDS)

    def wait_until_written(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._lines and time.monotonic() < until:
            time.sleep(PAUSE_SECONDS)

    def _write_some(self) -> None:
        """Whole lines, and no more than a pipe keeps in one piece, since workers share it."""
        data, count = self._lines[0], 1
        while count < len(self._lines) and len(data) + len(self._lines[count]) <= select.PIPE_BUF:
            data, count = data + self._lines[count], count + 1
        with suppress(OSError):
            while data:
                data = data[os.write(sys.stderr.fileno(), data) :]
        for _ in range(count):
            self._lines.popleft()


_log = _Log()


def configure_logs(level: str, **everywhere: object) -> None:
    """`everywhere` are fields for every line."""
    _log.least_level, _log.everywhere = logging.getLevelNamesMapping()[level.upper()], everywhere
    logging.basicConfig(level=logging.WARNING, handlers=[_log])
    logging.captureWarnings(True)
    Thread(target=_log.write_forever, name="log", daemon=True).start()
    atexit.register(flush_logs)


def log(event: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    if level >= _log.least_level:
        _log.add(event, level, error, fields)


def flush_logs() -> None:
    _log.wait_until_written(1.0)
