"""Turns what a handler has returned into an Ack."""

from collections.abc import Iterable, Mapping
from typing import Any

from topicwire._records import Output, produce_requests
from topicwire.v1 import consumer_pb2 as pb

# The server ends a session that sends a larger command.
MAX_COMMAND_BYTES = 32 << 20


class WrongReturn(Exception):
    """The program has a mistake, which no retry can mend."""


def build_ack(ids: list[int], result: object) -> pb.SubscribeRequest | None:
    """Returns None if there are no outputs. Any error but WrongReturn is a failure of the call."""
    items: list[Any] = [result]
    if isinstance(result, Iterable) and not isinstance(result, str | bytes | bytearray | Mapping):
        items = list(result)
    for item in items:
        if item is not None and not isinstance(item, Output):
            kind = type(result).__name__ + ("" if item is result else f" of {type(item).__name__}")
            raise WrongReturn(f"a handler returns None or Outputs, not {kind}")
    # `asyncio.gather` gives None for each call that has no output.
    outputs = [item for item in items if item is not None]
    if not outputs:
        return None
    request = pb.SubscribeRequest(ack=pb.Ack(ids=ids, produce=produce_requests(outputs)))
    if (size := request.ByteSize()) > MAX_COMMAND_BYTES:
        raise ValueError(f"the outputs take {size} bytes, and the limit is {MAX_COMMAND_BYTES}")
    return request
