"""A look at a large request before protobuf parses it.

An empty candidate is 2 bytes on the wire and about 80 once parsed, and protobuf has no limit on their number.
"""

from google.protobuf.descriptor import Descriptor

from vlnse.protocol.refusals import OversizedStep
from vlnse_client import navigator_pb2 as wire

FIELDS_PER_CANDIDATE = 16  # it has 9, with those of its position. Later clients may add some
_VARINT, _BYTES, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_TAG = wire.Step.DESCRIPTOR.fields_by_name["tag"]


def check_field_count(data: bytes, max_candidates: int) -> None:
    """Raises OversizedStep, or ValueError where the bytes are no message."""
    fields_left, tag = FIELDS_PER_CANDIDATE * (max_candidates + 2), 0

    def walk(message: Descriptor, at: int, end: int) -> None:
        nonlocal fields_left, tag
        while at < end:
            if (fields_left := fields_left - 1) < 0:
                raise OversizedStep(
                    tag, f"There are too many candidates or fields. The limit is {max_candidates} candidates."
                )
            key, at = _varint(data, at)
            field, kind = message.fields_by_number.get(key >> 3), key & 7
            if kind in _FIXED_BYTES:
                at += _FIXED_BYTES[kind]
                continue
            if kind not in (_VARINT, _BYTES):
                raise ValueError
            value, at = _varint(data, at)
            if kind == _BYTES:
                if field and field.message_type:
                    walk(field.message_type, at, at + value)
                at += value
            elif field is _TAG:
                tag = value % 2**64

    walk(wire.Request.DESCRIPTOR, 0, len(data))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where the next thing begins."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError
