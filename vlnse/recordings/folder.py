"""The folder that a server records into: private files, of which the oldest make room for new ones."""

import errno
import logging
import os
import re
import secrets
import time
import zlib
from contextlib import suppress
from io import FileIO
from pathlib import Path

from vlnse.recordings.format import BLOCK, FIRST_LINE, SUFFIX

FILES = 16  # in a full folder, so that making room drops about a sixteenth
MAX_FILE_BYTES = 64 * 2**20
_OUR_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}" + re.escape(SUFFIX))  # nothing else is ever deleted


class Folder:
    """For one thread. Several servers may share a folder, and each may then pass the limit by one file."""

    def __init__(self, path: Path, max_bytes: int, writers: int = 1) -> None:
        """It leaves room for the open files of `writers` in all. Raises OSError if it cannot write there."""
        self._file_bytes = min(max_bytes // max(FILES, 4 * writers), MAX_FILE_BYTES)
        self._path, self._max_bytes = path, max_bytes - (writers - 1) * self._file_bytes
        self._file: FileIO | None = None
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    def append(self, entries: bytearray) -> None:
        """Write one block. If that raises OSError, the file is left as it was."""
        file = self._file_with_room(BLOCK.size + len(entries))
        end = file.tell()
        head = (b"" if end else FIRST_LINE) + BLOCK.pack(len(entries), zlib.crc32(entries))
        try:
            if os.writev(file.fileno(), [head, entries]) < len(head) + len(entries):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self._file = None  # unless it can be mended, since half a block reads as damage
            file.truncate(file.seek(end))
            self._file = file
            raise

    def _file_with_room(self, nbytes: int) -> FileIO:
        if file := self._file:
            is_deleted = not os.fstat(file.fileno()).st_nlink
            if file.tell() + nbytes <= self._file_bytes and not is_deleted:
                return file
            if not file.tell():  # every write to it has failed
                Path(file.name).unlink(missing_ok=True)
            self._file = None
            file.close()
        if (room := max(self._file_bytes, len(FIRST_LINE) + nbytes)) > self._max_bytes:
            raise OSError(errno.EFBIG, "More arrived at once than the whole folder may hold")
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        self._drop_oldest(self._max_bytes - room)
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}{SUFFIX}"
        self._file = FileIO(self._path / name, "x", opener=lambda path, flags: os.open(path, flags, 0o600))
        return self._file

    def _drop_oldest(self, kept_bytes: int) -> None:
        files = []
        for path in self._path.iterdir():
            with suppress(FileNotFoundError):  # another server has just dropped it
                if _OUR_NAME.fullmatch(path.name):
                    files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime_ns):
            if (kept_bytes := kept_bytes - status.st_size) < 0:
                with suppress(FileNotFoundError):
                    path.unlink()
                    logging.getLogger(__name__).warning(
                        "Deleted the old recording %s (%d bytes), to stay within --record-mb.",
                        path,
                        status.st_size,
                    )
