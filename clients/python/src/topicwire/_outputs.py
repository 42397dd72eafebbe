"""Turns what a handler has returned into an Ack."""

from collections.abc import Iterable, Mapping
from typing import Any

from topicwire._records import Output, add_requests
from topicwire.v1 import consumer_pb2 as pb

# The server ends a session that sends a larger command.
MAX_COMMAND_BYTES = 32 << 20
_ACK_FRAMING = 10
_SINGLE = (Output, str, bytes, bytearray, Mapping)


class WrongReturn(Exception):
    """The program has a mistake, which no retry can mend."""


def build_ack(ids: list[int], result: object) -> tuple[pb.Ack, int] | None:
    """Returns the Ack with its size, or None if there are no outputs.

    Any error but WrongReturn is a failure of the call.
    """
    items: list[Any] = [result]
    if not isinstance(result, _SINGLE) and isinstance(result, Iterable):
        items = list(result)
    for item in items:
        if item is not None and not isinstance(item, Output):
            kind = type(result).__name__ + ("" if item is result else f" of {type(item).__name__}")
            raise WrongReturn(f"a handler returns None or Outputs, not {kind}")
    # `asyncio.gather` gives None for each call that has no output.
    outputs = [item for item in items if item is not None]
    if not outputs:
        return None
    ack = pb.Ack(ids=ids)
    add_requests(outputs, ack.produce.add)
    if (size := ack.ByteSize() + _ACK_FRAMING) > MAX_COMMAND_BYTES:
        raise ValueError(f"the outputs take {size} bytes, and the limit is {MAX_COMMAND_BYTES}")
    return ack, size
