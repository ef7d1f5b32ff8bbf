"""How recordings are stored. docs/recordings.md describes it for other programs.

A file is a line with the version, and then blocks. A block holds entries, each of which is one message of
one stream. Streams are interleaved, and may go on in a later file.
"""

from enum import IntEnum
from struct import Struct

from vlnse.base.files import Record
from vlnse.ensemble.vote import Vote

VERSION = 1
MAGIC = b"vlnse recording "
FIRST_LINE = b"%s%d\n" % (MAGIC, VERSION)
SUFFIX = ".vlnrec"

BLOCK = Struct("<II")  # the length of its entries in bytes, and their CRC-32
ENTRY = Struct("<QIBdI")  # its stream, its place in that stream from 0, its Kind, Unix time, and its length


class Kind(IntEnum):
    OPENING = 0  # an Opening, as JSON
    REQUEST = 1  # a vlnse.v1.Request
    REPLY = 2  # a vlnse.v1.Reply
    ENDING = 3  # the outcome that the log gives, as text


class Opening(Record):
    id: str  # the episode's. It is the caller's text, so it never goes into a file's name
    peer: str
    members: list[str]
    vote: Vote
    resent: int | None  # steps that the client sends again after a failover; None on its first stream
