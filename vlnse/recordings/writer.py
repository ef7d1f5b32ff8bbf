"""Recording, off the step's path: a stream only copies its messages into a bounded queue."""

import secrets
import time
from collections.abc import Callable
from threading import Condition, Thread

from vlnse.recordings.folder import Folder
from vlnse.recordings.format import ENTRY, Kind, Opening

QUEUE_BYTES = 16 * 2**20
PICTURE_QUEUE_BYTES = 64 * 2**20  # twice the largest message with pictures
PAUSE_SECONDS = 0.01  # between writes. A busy server's steps then share one, and a kill loses little
LOSSES = ("slow_disk", "write_failed")


class Recorder:
    def __init__(self, folder: Folder, pictures: bool, on_loss: Callable[[str, str], None]) -> None:
        """`on_loss` hears once of each stream that is cut short, with one of LOSSES and the reason."""
        self.keeps_pictures = pictures
        self.max_bytes = PICTURE_QUEUE_BYTES if pictures else QUEUE_BYTES
        self.nbytes = 0  # waiting, or being written
        self._folder, self._on_loss = folder, on_loss
        self._entries, self._streams = bytearray(), set[Transcript]()
        self._changed = Condition()
        Thread(target=self._write_forever, name="recorder", daemon=True).start()

    def open(self, opening: Opening) -> "Transcript":
        transcript = Transcript(self)
        transcript.add(Kind.OPENING, opening.model_dump_json().encode())
        return transcript

    def flush(self, seconds: float) -> bool:
        """Wait for the queue to empty, and say whether it did."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.nbytes, seconds)

    def enqueue(self, stream: "Transcript", head: bytes, data: bytes) -> None:
        with self._changed:
            if self.nbytes + len(head) + len(data) > self.max_bytes:
                self._lose(stream, "slow_disk", "The disk does not keep up")
                return
            if not self._entries:
                self._changed.notify_all()
            self._entries += head
            self._entries += data
            self.nbytes += len(head) + len(data)
            self._streams.add(stream)

    def _write_forever(self) -> None:
        while True:
            self._write_next()
            time.sleep(PAUSE_SECONDS)

    def _write_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._entries)
            entries, streams = self._entries, self._streams
            self._entries, self._streams = bytearray(), set()
        failure = None
        try:
            self._folder.append(entries)
        except OSError as error:
            failure = error.strerror or type(error).__name__
        with self._changed:
            if failure:
                for stream in streams:
                    self._lose(stream, "write_failed", failure)
            self.nbytes -= len(entries)
            self._changed.notify_all()

    def _lose(self, stream: "Transcript", cause: str, reason: str) -> None:
        if not stream.lost:
            stream.lost = True
            self._on_loss(cause, reason)


class Transcript:
    """One stream's messages. Once one is lost the rest are useless, so they are left out too."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._stream, self._count = recorder, secrets.randbits(64), 0
        self.keeps_pictures, self.lost = recorder.keeps_pictures, False

    def add(self, kind: Kind, data: bytes) -> None:
        if not self.lost:
            head = ENTRY.pack(self._stream, self._count, kind, time.time(), len(data))
            self._recorder.enqueue(self, head, data)
            self._count += 1
