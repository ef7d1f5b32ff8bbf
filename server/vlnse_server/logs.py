"""One JSON object a line, on standard error. Never give it an instruction, features or a token.

A thread does the writing, so a slow or unread log costs lines, and never holds up an episode.
"""

import atexit
import json
import logging
import time
import traceback
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from queue import Queue
from typing import Any

MAX_WAITING = 10_000  # lines

_logger = logging.getLogger("vlnse_server")
_waiting: Queue[logging.LogRecord] = Queue(MAX_WAITING)


class _JsonLines(logging.Formatter):
    """It takes other libraries' warnings too."""

    def __init__(self, everywhere: dict[str, object]) -> None:
        super().__init__()
        self._everywhere = everywhere

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
            **self._everywhere,
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Where, but not what: an exception's message may quote its input.
            frames = traceback.extract_tb(error.__traceback__)
            line["exception"] = type(error).__name__
            line["at"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        return json.dumps(line)


class _CountsLosses(QueueHandler):
    lost = 0

    def handleError(self, record: logging.LogRecord) -> None:
        """The queue is full."""
        self.lost += 1


class _Writer(QueueListener):
    def __init__(self, source: _CountsLosses) -> None:
        super().__init__(_waiting, logging.StreamHandler())
        self._source, self._told = source, 0

    def handle(self, record: logging.LogRecord) -> None:
        super().handle(record)
        if (lost := self._source.lost - self._told) and _waiting.empty():
            self._told += lost
            log("log_lines_lost", logging.WARNING, lines=lost)


def configure_logs(level: str, **everywhere: object) -> None:
    """`everywhere` are fields for every line."""
    (handler := _CountsLosses(_waiting)).setFormatter(_JsonLines(everywhere))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    _logger.setLevel(level.upper())
    _Writer(handler).start()
    atexit.register(flush_logs)


def log(event: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    _logger.log(level, event, exc_info=error, extra={"fields": fields})


def flush_logs() -> None:
    """For a second at most. The listener's own `stop` would wait for ever on a log that nobody reads."""
    until = time.monotonic() + 1.0
    while _waiting.unfinished_tasks and time.monotonic() < until:
        time.sleep(0.01)
