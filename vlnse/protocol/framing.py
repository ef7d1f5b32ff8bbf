"""A look at a large request before protobuf parses it.

An empty candidate is 2 bytes on the wire and about 80 once parsed, and protobuf has no limit on their number.
"""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

from vlnse.ensemble.parts import MAX_ROWS
from vlnse.protocol.refusals import OversizedStep
from vlnse_client import navigator_pb2 as wire

FIELDS_PER_CANDIDATE = 16  # it has 9, with those of its position. Later clients may add some
_VARINT, _BYTES, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_TAG = wire.Step.DESCRIPTOR.fields_by_name["tag"]


def check_field_count(data: bytes, max_candidates: int) -> None:
    """Raises OversizedStep, or ValueError where the bytes are no message."""
    tag = 0
    for count, (field, value) in enumerate(_fields(data, wire.Request.DESCRIPTOR, 0, len(data))):
        if count > FIELDS_PER_CANDIDATE * (max_candidates + 2) + MAX_ROWS:  # each row has an id
            raise OversizedStep(
                tag,
                f"There are too many candidates, rows or fields. The limit is {max_candidates} candidates, "
                "and the server's description gives that of each part's rows.",
            )
        if field is _TAG:
            tag = value % 2**64


def _fields(data: bytes, message: Descriptor, at: int, end: int) -> Iterator[tuple[object, int]]:
    """Each field's descriptor and its number or length, with those of the messages inside."""
    while at < end:
        key, at = _varint(data, at)
        field, kind = message.fields_by_number.get(key >> 3), key & 7
        if kind not in (_VARINT, _BYTES, *_FIXED_BYTES):
            raise ValueError
        value, at = (0, at + _FIXED_BYTES[kind]) if kind in _FIXED_BYTES else _varint(data, at)
        yield field, value
        if kind == _BYTES:
            if field and field.message_type:
                yield from _fields(data, field.message_type, at, at + value)
            at += value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where the next thing begins."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError
