from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, TypedDict

from google.protobuf.duration_pb2 import Duration

from topicwire.v1 import consumer_pb2

_DEFAULT_WINDOW = 500


class Subscription(TypedDict, total=False):
    """What to consume, and how. Times are in seconds."""

    topics: str | Sequence[str]
    pattern: str
    """A regular expression for a topic's whole name."""
    group: str
    queue: str
    broadcast: str
    """The prefix of its group. Give exactly one of `group`, `queue` and `broadcast`."""
    start: Literal["earliest", "latest"]
    """For a new group, or a broadcast."""
    concurrency: int
    """How many handlers run at once. The default is 1."""
    one_per_key: bool
    max_attempts: int
    dead_letter_topic: str
    backoff: Sequence[float]
    retry_topic: str
    transactional: bool
    filter: consumer_pb2.RecordFilter
    decode: bool
    stop_at_end: bool
    """Return once every record that is in the log now is handled."""
    max_processing_time: float
    """A handler that takes longer is cancelled, and has failed. The default is an hour."""
    open: consumer_pb2.Open
    """Every other field of the protocol, such as `window` and `drain_timeout`."""


def build_open(given: Subscription, batch_size: int) -> consumer_pb2.Open:
    unknown = given.keys() - Subscription.__annotations__.keys()
    if unknown:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    if len(given.keys() & {"group", "queue", "broadcast"}) != 1:
        raise ValueError("give exactly one of group, queue and broadcast")
    capacity = given.get("concurrency", 1) * batch_size
    if capacity < 1 or batch_size < 1 or given.get("max_processing_time", 1) <= 0:
        raise ValueError("concurrency, size and max_processing_time must be above zero")

    names = given.get("topics", ())
    message = consumer_pb2.Open(
        ack_mode=consumer_pb2.ACK_MODE_MANUAL,
        one_per_key=given.get("one_per_key", False),
        transactional=given.get("transactional", False),
        filter=given.get("filter"),
        decode=given.get("decode", False),
    )
    message.topics.names.extend([names] if isinstance(names, str) else names)
    message.topics.pattern = given.get("pattern", "")
    if "queue" in given:
        message.queue.id = given["queue"]
        # What it cannot begin now is left to other workers.
        message.window.max_records = capacity
    else:
        message.window.max_records = max(_DEFAULT_WINDOW, 2 * capacity)
    if "group" in given:
        message.group.id = given["group"]
    if "broadcast" in given:
        message.broadcast.prefix = given["broadcast"]
    if "start" in given:
        setattr(message.start, given["start"], True)
    if given.get("stop_at_end"):
        message.end.position.latest = True
    retry = consumer_pb2.RetryPolicy(
        max_attempts=given.get("max_attempts", 0),
        dead_letter_topic=given.get("dead_letter_topic", ""),
        backoff=map(duration, given.get("backoff", ())),
        retry_topic=given.get("retry_topic", ""),
    )
    if retry.ByteSize():
        message.retry.CopyFrom(retry)
    message.MergeFrom(given.get("open", consumer_pb2.Open()))
    return message


def duration(seconds: float) -> Duration:
    message = Duration()
    message.FromTimedelta(timedelta(seconds=seconds))
    return message
