import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from google.protobuf.duration_pb2 import Duration

from topicwire._partitions import Assignment, Notice, Partition
from topicwire.v1 import consumer_pb2

Offsets = Mapping[Any, int] | None

_MAX_MESSAGE_BYTES = 1 << 30
_CALLBACK_ARITIES = {"on_assigned": 1, "on_revoked": 2, "on_topics": 1, "on_notice": 1}
_ORDERS = {
    None: consumer_pb2.ORDER_UNSPECIFIED,
    "none": consumer_pb2.ORDER_NONE,
    "key": consumer_pb2.ORDER_KEY,
    "partition": consumer_pb2.ORDER_PARTITION,
}


class Subscription(TypedDict, total=False):
    """What to consume, and how. Times are in seconds."""

    topics: str | Sequence[str]
    pattern: str
    """A regular expression for a topic's whole name."""
    group: str
    queue: str
    broadcast: str
    """The prefix of its group. With none of `group`, `queue` and `broadcast`, the consumer reads
    every partition, and leaves nothing in Kafka."""
    require_topics: bool
    """Fail unless every named topic exists, and at least one topic matches."""
    instance_id: str
    """Names this worker in its `group`, so that its restart causes no rebalance."""
    start: Literal["earliest", "latest"]
    """For a new group, or a consumer without one."""
    concurrency: int
    """How many handlers run at once. The default is 1."""
    order: Literal["none", "key", "partition"]
    """Which records wait for an earlier one. The default is "partition" for one handler or for
    batches, "key" for several handlers, and "none" in a queue or with a retry topic."""
    one_per_key: bool
    """The same as `order="key"`."""
    circuit_breaker: bool
    """While most records fail, the server only probes, and counts no attempts. On by default."""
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
    on_assigned: Callable[[list[Assignment]], Offsets | Awaitable[Offsets]]
    """It runs before the first record of these partitions, and may return, by partition, the
    offsets to begin at. If it raises, they wait, and it is called again."""
    on_revoked: Callable[[list[Partition], bool], object]
    """It runs after the last handler of these partitions, and before they move. Its second argument
    is true if they are lost: another consumer may have them already."""
    on_topics: Callable[[list[str]], object]
    """It is given all the topics that match, whenever they change."""
    on_notice: Callable[[Notice], object]
    open: consumer_pb2.Open
    """Every other field of the protocol, such as `window` and `drain_timeout`."""


def build_open(given: Subscription, batch_size: int | None) -> consumer_pb2.Open:
    """`batch_size` is None if the handler takes single records."""
    unknown = given.keys() - Subscription.__annotations__.keys()
    if unknown:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    kinds = given.keys() & {"group", "queue", "broadcast"}
    if len(kinds) > 1 or not all(given.get(kind) for kind in kinds):
        raise ValueError(
            "give at most one of group, queue and broadcast, and do not leave it empty"
        )
    for name, arity in _CALLBACK_ARITIES.items():
        if callback := given.get(name):
            check_arity(name, callback, arity)
    if "instance_id" in given and "group" not in given:
        raise ValueError("instance_id needs a group")
    concurrency, size = given.get("concurrency", 1), 1 if batch_size is None else batch_size
    capacity = concurrency * size
    if concurrency < 1 or size < 1 or given.get("max_processing_time", 1) <= 0:
        raise ValueError("concurrency, size and max_processing_time must be above zero")
    if given.get("order") not in _ORDERS:
        raise ValueError('order must be "none", "key" or "partition"')

    message = consumer_pb2.Open(
        ack_mode=consumer_pb2.ACK_MODE_MANUAL,
        order=_ORDERS[given.get("order")],
        one_per_key=given.get("one_per_key", False),
        transactional=given.get("transactional", False),
        filter=given.get("filter"),
        decode=given.get("decode", False),
        require_topics=given.get("require_topics", False),
    )
    message.topics.names.extend(names(given.get("topics")))
    message.topics.pattern = given.get("pattern", "")
    message.window.max_message_bytes = _MAX_MESSAGE_BYTES
    message.window.concurrency = given.get("concurrency", 1)
    if "queue" in given:
        message.queue.id = given["queue"]
        # What it cannot begin now is left to other workers.
        message.window.max_records = capacity
    if "group" in given:
        message.group.id = given["group"]
        message.group.instance_id = given.get("instance_id", "")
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
    message.packed = message.report_readiness = message.report_positions = True
    message.confirm_rebalances = bool(given.get("on_assigned") or given.get("on_revoked"))
    if message.window.auto or not message.window.max_records:
        message.window.auto = True
        message.window.min_records = message.window.min_records or 2 * capacity

    if message.ack_mode == consumer_pb2.ACK_MODE_AUTO:
        return message
    if message.HasField("group") and not message.partitions:
        message.takeover.SetInParent()
    if given.get("circuit_breaker", True):
        message.retry.circuit_breaker = True
    is_chosen = message.order or message.one_per_key
    if not (is_chosen or message.HasField("queue") or message.retry.retry_topic):
        is_keyed = concurrency > 1 and batch_size is None
        message.order = consumer_pb2.ORDER_KEY if is_keyed else consumer_pb2.ORDER_PARTITION
    return message


def names(given: str | Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def check_arity(name: str, function: Any, arity: int) -> None:  # noqa: ANN401
    """Otherwise every call would fail for a mistake that shows before the first."""
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arity)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        arguments = "one argument" if arity == 1 else "two arguments"
        raise TypeError(f"{name} is called with {arguments}: {error}") from None


def duration(seconds: float) -> Duration:
    message = Duration()
    message.FromTimedelta(timedelta(seconds=seconds))
    return message
