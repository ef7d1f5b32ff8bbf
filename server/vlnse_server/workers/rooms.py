"""Which workers have room for another episode: a byte for each, in memory that they all map.

Messages through the supervisor would be out of date just when episodes come and go fastest.
"""

import mmap
import os

NO_ROOM, FOR_REPLAYS, FOR_ALL = range(3)


class Rooms:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._rooms = descriptor, mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, workers: int) -> "Rooms":
        os.ftruncate(descriptor := os.memfd_create("vlnse-rooms"), workers)
        return cls(descriptor)

    def publish(self, worker: int, room: int) -> None:
        self._rooms[worker] = room

    def with_room(self, replay: bool) -> list[int]:
        least = FOR_REPLAYS if replay else FOR_ALL
        return [worker for worker, room in enumerate(self._rooms[:]) if room >= least]
