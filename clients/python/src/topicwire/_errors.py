from typing import TYPE_CHECKING

import grpc

if TYPE_CHECKING:
    from topicwire._records import Record

_RETRIABLE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.ABORTED,
)
# What gRPC makes of a stream that the network or a proxy has broken.
_BROKEN = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)


class TopicwireError(Exception):
    """A failed call. `reason` is the server's, such as ACCESS_DENIED, or empty if it gave none."""

    def __init__(self, code: grpc.StatusCode, reason: str, message: str) -> None:
        super().__init__(code, reason, message)
        self.code = code
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return f"{self.reason or self.code.name}: {self.message}"

    @property
    def is_retriable(self) -> bool:
        return self.code in _RETRIABLE or (not self.reason and self.code in _BROKEN)


class Nack(Exception):
    """Raise it to choose what becomes of a record that has failed. `delay` is in seconds.

    A batch handler names the bad one of its records with `record`. The others then come again, and
    lose no attempt.
    """

    def __init__(
        self,
        reason: str,
        *,
        delay: float | None = None,
        dead_letter: bool = False,
        record: "Record | None" = None,
    ) -> None:
        super().__init__(reason)
        self.delay = delay
        self.dead_letter = dead_letter
        self.record = record


def convert(error: grpc.aio.AioRpcError, address: str) -> TopicwireError:
    reason = str(dict(tuple(error.trailing_metadata() or ())).get("topicwire-reason", ""))
    message = error.details() or ""
    return TopicwireError(error.code(), reason, message if reason else f"{address}: {message}")
