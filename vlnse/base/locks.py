"""One process at a time in a folder that keeps work."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vlnse.base.errors import InputError
from vlnse.base.terminal import note

LOCK = ".lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InUse(InputError):
    """Another process holds the lock."""


class NoRoom(InputError, OSError):
    """A full disk. Callers that know a better remedy catch it as the OSError that it is."""

    def __str__(self) -> str:
        return f"Could not write {self.filename}: {self.strerror}. Make room, and run the same command again."


@contextmanager
def naming_full_disk(subject: Path) -> Iterator[None]:
    """The system's own error names no path."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise NoRoom(error.errno, error.strerror, str(subject)) from None
        raise


@contextmanager
def locked(folder: Path, subject: Path | None = None, wait: bool = False) -> Iterator[None]:
    """Create `folder` and hold it. It is removed afterwards if it is empty.

    Messages name `subject`, the output that the work is for. The system frees the lock if its holder dies.
    """
    subject = subject or folder
    with naming_full_disk(subject), _acquire(folder, subject, wait) as lock:
        try:
            yield
        finally:
            with suppress(OSError):
                if not lock.tell():  # one with content is another program's
                    (folder / LOCK).unlink()
                folder.rmdir()


def _acquire(folder: Path, subject: Path, wait: bool) -> BinaryIO:
    misses = 0
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / LOCK).open("ab")
        except (FileNotFoundError, FileExistsError):
            if (misses := misses + 1) > 100:
                raise
            continue  # the last holder has just removed the folder
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                lock.close()
                raise InUse(
                    f"Another process is working on {subject}. Wait for it to end, or write somewhere else."
                ) from None
            note(f"Waiting for another process that is working on {subject}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        # A holder deletes the file before it lets go, and a lock on a deleted file keeps nobody out.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK).stat()):
                return lock
        lock.close()
