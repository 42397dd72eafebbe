"""The layout of `Batch.packed`, which docs/writing-a-client.md describes."""

import struct
import zlib
from collections.abc import Iterable, Iterator

import grpc
from topicwire._errors import TopicwireError

_BATCH_HEAD = struct.Struct("<IIQ")
# The offset, the timestamp, the retries, and the lengths of the key, the value and the details.
HEAD = struct.Struct("<qqIiiI")
_HEADER_HEAD = struct.Struct("<ii")
NULL = -1

Header = tuple[str, bytes | None]


def split(packed: bytes) -> Iterator[tuple[int, int, int]]:
    """Gives each record's delivery id, start and end."""
    checksum = zlib.crc32(memoryview(packed)[4:]).to_bytes(4, "little")
    if len(packed) < _BATCH_HEAD.size or not packed.startswith(checksum):
        raise TopicwireError(grpc.StatusCode.DATA_LOSS, "", "a batch was damaged on its way here")
    _, count, first_id = _BATCH_HEAD.unpack_from(packed)
    ends = struct.unpack_from(f"<{count}I", packed, _BATCH_HEAD.size)
    starts = (_BATCH_HEAD.size + 4 * count, *ends)
    return zip(range(first_id, first_id + count), starts, ends, strict=False)


def details_and_headers(record: bytes) -> tuple[bytes, int]:
    """Returns the record's details, and where its headers begin."""
    _, _, _, key, value, details = HEAD.unpack_from(record)
    start = HEAD.size + max(key, 0) + max(value, 0)
    return record[start : start + details], start + details


def read_headers(record: bytes, at: int) -> list[Header]:
    headers = []
    while at < len(record):
        name_length, value_length = _HEADER_HEAD.unpack_from(record, at)
        middle = at + _HEADER_HEAD.size + name_length
        name = record[middle - name_length : middle].decode(errors="replace")
        at = middle + max(value_length, 0)
        headers.append((name, None if value_length == NULL else record[middle:at]))
    return headers


def pack(
    numbers: tuple[int, int, int], key: bytes | None, value: bytes | None, headers: Iterable[Header]
) -> bytes:
    """Makes one record. `numbers` are its offset, timestamp and retries."""
    parts = [HEAD.pack(*numbers, _length(key), _length(value), 0), key, value]
    for name, content in headers:
        parts += _HEADER_HEAD.pack(len(name.encode()), _length(content)), name.encode(), content
    return b"".join(part or b"" for part in parts)


def _length(field: bytes | None) -> int:
    return NULL if field is None else len(field)
