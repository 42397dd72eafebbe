import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from topicwire.v1 import common_pb2, consumer_pb2, producer_pb2

Headers = Sequence[tuple[str, bytes | str | None]]
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")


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

    # It reads its fields from the message only when asked, since most handlers want few.
    __slots__ = ("_message", "_source")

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
        self._message = consumer_pb2.ConsumedRecord(
            offset=offset,
            timestamp_ms=timestamp_ms,
            key_bytes=_field(key),
            value_bytes=_field(value),
            headers=_header_messages(headers),
            retries=retries,
        )

    @property
    def topic(self) -> str:
        return self._message.origin.topic or self._source.topic

    @property
    def partition(self) -> int:
        origin = self._message.origin
        return origin.partition if origin.topic else self._source.partition

    @property
    def offset(self) -> int:
        origin = self._message.origin
        return origin.offset if origin.topic else self._message.offset

    @property
    def timestamp_ms(self) -> int | None:
        return self._message.timestamp_ms if self._message.HasField("timestamp_ms") else None

    @property
    def key(self) -> bytes | None:
        field = self._message.WhichOneof("key")
        return _encode(getattr(self._message, field)) if field else None

    @property
    def value(self) -> bytes | None:
        return _value_of(self._message)

    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """In their order. A name may repeat."""
        return [(header.key, _value_of(header)) for header in self._message.headers]

    @property
    def retries(self) -> int:
        """Its failed attempts so far."""
        return self._message.retries

    @property
    def key_decoding(self) -> consumer_pb2.Decoding | None:
        return self._message.key_decoding if self._message.HasField("key_decoding") else None

    @property
    def value_decoding(self) -> consumer_pb2.Decoding | None:
        """With `decode`: the value's schema, and a `problem` if it could not be made JSON."""
        return self._message.value_decoding if self._message.HasField("value_decoding") else None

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


@dataclass(frozen=True, slots=True)
class Output:
    """A record to write. Text is written as UTF-8, and None as Kafka's null."""

    topic: str
    value: bytes | str | None
    _: KW_ONLY
    key: bytes | str | None = None
    headers: Headers = ()
    partition: int | None = None
    timestamp_ms: int | None = None


def wrap(batch: consumer_pb2.Batch, due: float) -> list[Record]:
    source = Source(batch.topic, batch.partition, due, batch.isolated)
    records = []
    for message in batch.records:
        record = object.__new__(Record)
        record._message = message
        record._source = source
        records.append(record)
    return records


def delivery_ids(records: Iterable[Record]) -> list[int]:
    return [record._message.id for record in records]


def produce_requests(outputs: Iterable[Output]) -> list[producer_pb2.ProduceRequest]:
    runs = itertools.groupby(outputs, lambda output: output.topic)
    return [
        producer_pb2.ProduceRequest(topic=topic, records=map(_new_record, run))
        for topic, run in runs
    ]


def _new_record(output: Output) -> producer_pb2.NewRecord:
    return producer_pb2.NewRecord(
        key_bytes=_field(output.key),
        value_bytes=_field(output.value),
        headers=_header_messages(output.headers),
        partition=output.partition,
        timestamp_ms=output.timestamp_ms,
    )


def _header_messages(headers: Headers) -> list[common_pb2.Header]:
    return [common_pb2.Header(key=name, value_bytes=_field(value)) for name, value in headers]


def _value_of(message: consumer_pb2.ConsumedRecord | common_pb2.Header) -> bytes | None:
    field = message.WhichOneof("value")
    return _encode(getattr(message, field)) if field else None


def _encode(data: bytes | str | None) -> bytes | None:
    return data.encode() if isinstance(data, str) else data


def _field(data: bytes | str | None) -> Any:  # noqa: ANN401
    """None leaves a field unset, which the generated types do not show."""
    return _encode(data)
