"""What lets a consumer's next session take the place of its last one."""

import asyncio
import time
from collections.abc import Callable

from topicwire._log import log
from topicwire.v1 import consumer_pb2 as pb

_TICK = 0.25


class Journal:
    """What the server has sent since its last Checkpoint, and the acks that it has yet to count."""

    def __init__(self) -> None:
        self.receipts = bytearray()
        self.acked_ids: list[int] = []

    def checkpoint(self, checkpoint: pb.Checkpoint) -> None:
        self.receipts = bytearray(checkpoint.receipt)
        del self.acked_ids[: checkpoint.acked_count]

    def takeover(self, held_ids: list[int]) -> pb.Takeover:
        receipts = bytes(self.receipts)
        return pb.Takeover(receipts=receipts, acked_ids=self.acked_ids, held_ids=held_ids)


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
        self._has_lapsed = False
        self._renewed_at = 0.0
        # It grows by ticks, so that a blocked event loop does not look like a silent server.
        self._silence = 0.0
        # A stream may be silent for this many leases.
        self._patience = 0.5

    def begin_stream(self, leave: Callable[[], None]) -> None:
        self._leave, self._silence = leave, 0

    def grant(self, duration: float) -> None:
        self.duration, self._is_open = duration, True
        self.settled.set()

    def renew(self) -> None:
        self._silence = 0
        if self._is_open:
            self._renewed_at = time.monotonic()
            if self._has_lapsed:
                self._has_lapsed = False
                self._resume()

    def end_stream(self, was_silent: bool) -> None:
        # A slow link or a slow Open must get through in the end.
        self._patience = 2 * self._patience if was_silent else 0.5
        self._leave, self._is_open = None, False
        if self.duration and not self._has_lapsed:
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
        if age >= self.duration and not self._has_lapsed:
            log.warning("the lease has run out, so any running handlers are cancelled")
            self._has_lapsed = True
            self.settled.set()
            self._suspend()
        if self._leave and self._silence >= self._patience * self.duration:
            self._leave()
