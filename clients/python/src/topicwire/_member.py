"""The part of a consumer that outlives a stream, while its sessions take each other's place."""

import asyncio
from collections.abc import Callable

from topicwire._lanes import Partitions
from topicwire._pool import Pool, Work
from topicwire._takeover import Journal, Lease
from topicwire._writer import Writer
from topicwire.v1 import consumer_pb2 as pb


class Member:
    def __init__(self, open_: pb.Open, work: Work, stop: asyncio.Event) -> None:
        self.journal = Journal() if open_.HasField("takeover") else None
        self.writer = Writer(self.journal)
        self.pool = Pool(work, self.writer, self._end)
        self.lease = Lease(self.pool.suspend, self.pool.resume)
        # The consumer must end with this, however the stream ends.
        self.fault: Exception | None = None
        # It closes the session that is open, if there is one.
        self.close: Callable[[], None] | None = None
        self._stop = stop
        helpers = self.lease.run(), self._watch(work.watchdog.interval)
        self._tasks = [asyncio.create_task(helper) for helper in helpers]

    def begin_stream(self, open_: pb.Open, partitions: Partitions) -> None:
        """It holds the lock, so each answer is either in the Takeover or follows it."""
        request = pb.SubscribeRequest(open=open_)
        with self.writer.lock:
            self.writer.clear()
            self.pool.drop_waiting()
            if self.journal:
                request.open.takeover.CopyFrom(
                    self.journal.takeover(self.pool.held_ids(), partitions)
                )
            self.writer.send(request)

    def is_stopping(self) -> bool:
        """A stop waits while the place is kept, since only the next session can commit."""
        return self._stop.is_set() and self.lease.settled.is_set()

    async def stopping(self) -> None:
        await self._stop.wait()
        await self.lease.settled.wait()

    async def stop(self) -> None:
        """Only the first call does anything."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks:
            await self.pool.stop()

    async def _watch(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            with self.writer.lock:
                self.pool.watch()

    def _end(self, fault: Exception) -> None:
        self.fault = self.fault or fault
        self.pool.halt()
        self._stop.set()
        if self.close:
            self.close()
