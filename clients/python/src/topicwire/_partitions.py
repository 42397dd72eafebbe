"""What a consumer's callbacks are given."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from topicwire.v1 import common_pb2, consumer_pb2


class Partition(NamedTuple):
    """It equals the tuple `(record.topic, record.partition)`."""

    topic: str
    partition: int


class Assignment(Partition):
    """A new partition, which equals its Partition."""

    offset: int
    """Where it begins, unless the callback returns another offset."""
    topic_id: str
    """It changes when a topic is deleted and created again, which makes stored offsets wrong."""

    @classmethod
    def of(cls, message: common_pb2.PartitionOffset) -> Self:
        assignment = cls(message.topic, message.partition)
        assignment.offset, assignment.topic_id = message.offset, message.topic_id
        return assignment


@dataclass(frozen=True)
class Notice:
    """Something that the session survives. `reason` is a word such as RECORDS_EXPIRED."""

    reason: str
    message: str
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None

    @classmethod
    def of(cls, message: consumer_pb2.Notice) -> Self:
        return cls(
            message.problem.reason,
            message.problem.message,
            message.topic or None,
            message.partition if message.HasField("partition") else None,
            message.offset if message.HasField("offset") else None,
        )
