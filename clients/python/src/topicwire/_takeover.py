"""What lets a consumer's next session take the place of its last one."""

import asyncio
import time
from collections.abc import Callable

from topicwire._lanes import Partitions
from topicwire._log import log
from topicwire.v1 import consumer_pb2 as pb
from topicwire.v1.common_pb2 import TopicPartition

_TICK = 0.25
# In leases: how long a stream may be silent at first, and how long headers may take in a hurry.
_FIRST_PATIENCE = 0.5
_HURRY = 0.1


class Journal:
    """What the server has sent since its last Checkpoint, and the acks that it has yet to count."""

    def __init__(self) -> None:
        self.receipts = bytearray()
        self.acked_ids: list[int] = []

    def checkpoint(self, checkpoint: pb.Checkpoint) -> None:
        self.receipts = bytearray(checkpoint.receipt)
        del self.acked_ids[: checkpoint.acked_count]

    def takeover(self, held_ids: list[int], partitions: Partitions) -> pb.Takeover:
        return pb.Takeover(
            receipts=bytes(self.receipts),
            acked_ids=self.acked_ids,
            held_ids=held_ids,
            partitions=[
                TopicPartition(topic=topic, partition=index) for topic, index in partitions
            ],
        )


class Lease:
    """Leaves a stream that is silent, and suspends the work once the place may be another's."""

    def __init__(self, suspend: Callable[[], None], resume: Callable[[], None]) -> None:
        # It is zero until a session has opened with takeover.
        self.duration = 0.0
        # It is clear while the place is kept for a session that has yet to open.
        self.settled = asyncio.Event()
        self.settled.set()
        self._suspend = suspend
        self._resume = resume
        self._leave: Callable[[], None] | None = None
        self._is_open = False
        self.has_lapsed = False
        self._renewed_at = 0.0
        # It grows by ticks, so that a blocked event loop does not look like a silent server.
        self._silence = 0.0
        # A stream may be silent for this many leases.
        self._patience = _FIRST_PATIENCE
        # For this long, the first patience would have been enough.
        self._calm = 0.0
        self._is_hurried = False

    def begin_stream(self, leave: Callable[[], None]) -> None:
        self._leave, self._silence, self._calm = leave, 0, 0
        # A load balancer may send this stream to the same frozen instance as the last.
        self._is_hurried = self._patience > _FIRST_PATIENCE and not self.settled.is_set()

    def on_headers(self) -> None:
        self._is_hurried = False

    def grant(self, duration: float) -> None:
        self.duration, self._is_open = duration, True
        self.settled.set()

    def renew(self) -> None:
        self._silence = 0
        if self._is_open:
            self._renewed_at = time.monotonic()
            if self.has_lapsed:
                self.has_lapsed = False
                self._resume()

    def end_stream(self, was_silent: bool) -> None:
        # A slow link or a slow Open must get through in the end.
        if not self._is_hurried:
            self._patience = 2 * self._patience if was_silent else _FIRST_PATIENCE
        self._leave, self._is_open = None, False
        if self.duration and not self.has_lapsed:
            self.settled.clear()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self.duration:
                self._tick()

    def _tick(self) -> None:
        self._silence += _TICK
        # Without a session the server's clock runs, so the next tick must not come too late.
        age = self._silence if self._is_open else time.monotonic() + _TICK - self._renewed_at
        if age >= self.duration and not self.has_lapsed:
            log.warning("the lease has run out, so any running handlers are cancelled")
            self.has_lapsed = True
            self.settled.set()
            self._suspend()
        self._calm = self._calm + _TICK if self._silence < _FIRST_PATIENCE * self.duration else 0
        if self._calm >= self.duration:
            self._patience = _FIRST_PATIENCE
        patience = _HURRY if self._is_hurried else self._patience
        if self._leave and self._silence >= patience * self.duration:
            self._leave()
