import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from topicwire import _packed as layout
from topicwire._packed import NULL
from topicwire.v1 import common_pb2, consumer_pb2, producer_pb2

Data = bytes | bytearray | memoryview | str
Headers = Sequence[tuple[str, Data | None]]
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_HEAD_BYTES = layout.HEAD.size
_read_head: Callable[[bytes], tuple[int, ...]] = layout.HEAD.unpack_from


@dataclass(frozen=True, slots=True)
class Source:
    """What the records of one Batch event share."""

    topic: str
    partition: int
    # When they stop waiting for a batch to fill.
    due: float = 0
    is_isolated: bool = False


class Record:
    """A Kafka record. A key or a value of None is Kafka's null, and b"" is empty.

    A record from the retry topic has the topic, partition and offset where it was first read.
    """

    # It reads its fields from its bytes only when asked, since most handlers want few.
    __slots__ = ("_id", "_packed", "_source")

    def __init__(
        self,
        value: bytes | str | None = None,
        *,
        key: bytes | str | None = None,
        headers: Headers = (),
        topic: str = "test",
        partition: int = 0,
        offset: int = 0,
        timestamp_ms: int | None = None,
        retries: int = 0,
    ) -> None:
        """Makes a record for a handler's tests."""
        self._source = Source(topic, partition)
        self._id = 0
        self._packed = layout.pack(
            (offset, NULL if timestamp_ms is None else timestamp_ms, retries),
            _encode(key),
            _encode(value),
            [(name, _encode(content)) for name, content in headers],
        )

    @property
    def topic(self) -> str:
        origin = self._origin()
        return origin.topic if origin else self._source.topic

    @property
    def partition(self) -> int:
        origin = self._origin()
        return origin.partition if origin else self._source.partition

    @property
    def offset(self) -> int:
        origin = self._origin()
        return origin.offset if origin else _read_head(self._packed)[0]

    @property
    def timestamp_ms(self) -> int | None:
        timestamp = _read_head(self._packed)[1]
        return None if timestamp == NULL else timestamp

    @property
    def key(self) -> bytes | None:
        length = _read_head(self._packed)[3]
        return None if length == NULL else self._packed[_HEAD_BYTES : _HEAD_BYTES + length]

    @property
    def value(self) -> bytes | None:
        _, _, _, key_length, length, _ = _read_head(self._packed)
        start = _HEAD_BYTES + key_length if key_length > 0 else _HEAD_BYTES
        return None if length == NULL else self._packed[start : start + length]

    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """In their order. A name may repeat."""
        return layout.read_headers(self._packed, layout.details_and_headers(self._packed)[1])

    @property
    def retries(self) -> int:
        """Its failed attempts so far."""
        return _read_head(self._packed)[2]

    @property
    def key_decoding(self) -> consumer_pb2.Decoding | None:
        details = self._details()
        return details.key_decoding if details and details.HasField("key_decoding") else None

    @property
    def value_decoding(self) -> consumer_pb2.Decoding | None:
        """With `decode`: the value's schema, and a `problem` if it could not be made JSON."""
        details = self._details()
        return details.value_decoding if details and details.HasField("value_decoding") else None

    @property
    def trace_context(self) -> dict[str, str]:
        """For OpenTelemetry's `propagate.extract`."""
        return {
            name: value.decode(errors="replace")
            for name, value in self.headers
            if name in _TRACE_HEADERS and value is not None
        }

    def json(self) -> Any:  # noqa: ANN401
        """The value, parsed. None for a null value."""
        value = self.value
        return None if value is None else json.loads(value)

    def __repr__(self) -> str:
        return f"Record({self.topic} {self.partition} {self.offset})"

    def _details(self) -> consumer_pb2.ConsumedRecord | None:
        if not _read_head(self._packed)[5]:
            return None
        return consumer_pb2.ConsumedRecord.FromString(layout.details_and_headers(self._packed)[0])

    def _origin(self) -> common_pb2.PartitionOffset | None:
        details = self._details()
        return details.origin if details and details.HasField("origin") else None


@dataclass(frozen=True, slots=True)
class Output:
    """A record to write. Text is written as UTF-8, and None as Kafka's null."""

    topic: str
    value: Data | None
    _: KW_ONLY
    key: Data | None = None
    headers: Headers = ()
    partition: int | None = None
    timestamp_ms: int | None = None
    encode: bool | producer_pb2.Encode = False
    """The value is JSON, to be written with the topic's latest schema, or as an Encode says."""


def wrap(batch: consumer_pb2.Batch, due: float) -> list[Record]:
    source = Source(batch.topic, batch.partition, due, batch.isolated)
    packed, records, new = batch.packed, [], object.__new__
    for delivery_id, start, end in layout.split(packed):
        record = new(Record)
        record._id = delivery_id
        # A slice is a copy, so a handler that keeps the record does not keep its batch.
        record._packed = packed[start:end]
        record._source = source
        records.append(record)
    return records


def delivery_ids(records: Iterable[Record]) -> list[int]:
    return [record._id for record in records]


def add_requests(outputs: Iterable[Output], add: Callable[[], producer_pb2.ProduceRequest]) -> None:
    """It calls `add` for each run of one topic. Messages are filled in place, which is fastest."""
    topic: object = object()
    for output in outputs:
        if output.topic != topic:
            request = add()
            request.topic = topic = output.topic
            add_record = request.records.add
        record = add_record()
        if (key := output.key) is not None:
            record.key_bytes = _to_bytes(key)
        if (value := output.value) is not None:
            record.value_bytes = _to_bytes(value)
        for name, content in output.headers:
            header = record.headers.add()
            header.key = name
            if content is not None:
                header.value_bytes = _to_bytes(content)
        if output.partition is not None:
            record.partition = output.partition
        if output.timestamp_ms is not None:
            record.timestamp_ms = output.timestamp_ms
        if (encode := output.encode) is True:
            record.encode.SetInParent()
        elif encode:
            record.encode.CopyFrom(encode)


def _encode(data: Data | None) -> bytes | None:
    return None if data is None else _to_bytes(data)


def _to_bytes(data: Data) -> bytes:
    if isinstance(data, bytes):
        return data
    # A memoryview refuses a number, of which `bytes` would make so many zeros.
    return data.encode() if isinstance(data, str) else memoryview(data).tobytes()
