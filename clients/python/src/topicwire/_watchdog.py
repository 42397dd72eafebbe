"""Finds the calls that take too long."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from topicwire._lanes import Lane
from topicwire._log import LogLimit, log
from topicwire._records import Record
from topicwire.v1 import consumer_pb2 as pb

# A call that has been cancelled has this long to return.
GRACE = 10
_SLOW = 30
_SLOW_LINES_APART = 10


@dataclass(eq=False, slots=True)
class Runner:
    """One of the pool's workers. It goes from call to call until no record is ready."""

    records: Sequence[Record] = ()
    lanes: Sequence[Lane] = ()
    # If the present call has returned outputs: their Ack, and its size.
    ack: tuple[pb.Ack, int] | None = None
    # Until this time, it may go on in its lane without a turn of the pool's.
    stays_until: float = -math.inf
    task: asyncio.Task[None] | None = None
    # The present call has run since this time.
    since: float = math.inf
    warned_at: float = -math.inf
    overdue_at: float | None = None
    is_on_thread: bool = False
    is_revoked: bool = False
    is_given_up: bool = False

    def needs_warning(self, now: float) -> bool:
        return now - self.since >= max(_SLOW, 2 * (self.warned_at - self.since))

    def revoke(self) -> None:
        self.is_revoked, self.stays_until = True, -math.inf

    def cancel(self) -> None:
        self.stays_until = -math.inf
        # A thread cannot be stopped, so it counts as busy until it returns.
        if self.task and not self.is_on_thread:
            self.task.cancel()


class Watchdog:
    def __init__(self, max_processing_time: float) -> None:
        self.interval = min(max(max_processing_time / 4, 0.01), 0.5)
        self._limit = max_processing_time
        self._quiet_until = -math.inf
        self._cancelled_lines = LogLimit()
        self._given_up_lines = LogLimit()

    def check(self, runners: Collection[Runner]) -> list[Runner]:
        """Warns of slow calls, cancels overdue ones, and returns those that are now given up."""
        now = time.monotonic()
        running = [it for it in runners if it.records and not it.is_given_up]
        self._warn(running, now)
        for runner in running:
            if runner.overdue_at is None:
                if now - runner.since >= self._limit:
                    line = "cancelling the handler of %r: it takes too long"
                    self._cancelled_lines.log(logging.WARNING, line, runner.records[0])
                    runner.overdue_at = now
                    runner.cancel()
            elif now - runner.overdue_at >= min(GRACE, self._limit):
                line = "giving up on the handler of %r: it is overdue, and does not return"
                self._given_up_lines.log(logging.ERROR, line, runner.records[0])
                runner.is_given_up = True
        return [it for it in running if it.is_given_up]

    def _warn(self, running: list[Runner], now: float) -> None:
        if now < self._quiet_until or not any(it.needs_warning(now) for it in running):
            return
        self._quiet_until = now + _SLOW_LINES_APART
        # Calls that started together share one line, even if a check falls between them.
        soon = now + 1
        slow = [it for it in running if soon - it.since >= _SLOW]
        for runner in slow:
            if runner.needs_warning(soon):
                runner.warned_at = now
        oldest = min(slow, key=lambda it: it.since)
        others = f", the oldest of {len(slow)} slow calls" if len(slow) > 1 else ""
        line = "the handler of %r has been running for %d s%s"
        log.warning(line, oldest.records[0], now - oldest.since, others)
