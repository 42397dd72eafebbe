"""Runs handlers on the records of one session, and says what has become of each."""

import asyncio
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from topicwire._errors import Nack
from topicwire._records import Output, Record, produce_requests, wrap
from topicwire._subscription import duration
from topicwire._writer import Writer
from topicwire.v1 import consumer_pb2 as pb

log = logging.getLogger("topicwire")

Partitions = Collection[tuple[str, int]]


@dataclass(frozen=True)
class Work:
    handler: Callable[[Any], Any]
    # Unset for a coroutine function.
    threads: ThreadPoolExecutor | None
    concurrency: int
    # Unset if the handler takes one record, and not a list.
    batch_size: int | None
    batch_wait: float
    max_processing_time: float
    has_dead_letters: bool


@dataclass(eq=False)
class _Runner:
    """One of the pool's workers. It goes from record to record until none is ready."""

    records: list[Record]
    began: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None
    is_revoked: bool = False
    is_overdue: bool = False


class Pool:
    def __init__(self, work: Work, writer: Writer) -> None:
        self._work = work
        self._writer = writer
        self._waiting: deque[Record] = deque()
        self._runners: set[_Runner] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, batch: pb.Batch) -> None:
        due = time.monotonic() + (0 if batch.isolated else self._work.batch_wait)
        self._waiting.extend(wrap(batch, due))
        self._dispatch()

    def release(self, partitions: Partitions) -> None:
        """Gives back the records that no handler has begun."""
        ids = [record._message.id for record in self._waiting if _is_in(partitions, record)]
        if ids:
            self._waiting = deque(it for it in self._waiting if not _is_in(partitions, it))
            self._writer.send(pb.SubscribeRequest(release=pb.Release(ids=ids)))
            self._dispatch()

    def revoke(self, partitions: Partitions) -> None:
        self.release(partitions)
        for runner in self._runners:
            if any(_is_in(partitions, record) for record in runner.records):
                log.warning("cancelling the handler of %r: its partition moved", runner.records[0])
                runner.is_revoked = True
                self._cancel(runner)

    def extend(self) -> None:
        """Restarts the ack timeout of every record whose handler is not overdue."""
        ids = [record._message.id for record in self._waiting]
        for runner in self._runners:
            if time.monotonic() - runner.began < self._work.max_processing_time:
                ids.extend(record._message.id for record in runner.records)
            elif not runner.is_overdue:
                log.warning("cancelling the handler of %r: it takes too long", runner.records[0])
                runner.is_overdue = True
                self._cancel(runner)
        if ids:
            self._writer.send(pb.SubscribeRequest(extend=pb.Extend(ids=ids)))

    async def stop(self, grace: float) -> None:
        """Waits for the handlers, so that they do not run beside those of the next session."""
        self._waiting.clear()
        for runner in self._runners:
            runner.is_revoked = True
            self._cancel(runner)
        tasks = [runner.task for runner in self._runners if runner.task]
        if tasks and (await asyncio.wait(tasks, timeout=grace))[1]:
            log.warning("handlers are still running after their session has ended")

    def _cancel(self, runner: _Runner) -> None:
        # A thread cannot be stopped, so it counts as busy until it returns.
        if runner.task and not self._work.threads:
            runner.task.cancel()

    def _take(self) -> list[Record]:
        waiting, size = self._waiting, self._work.batch_size
        if not size:
            return [waiting.popleft()] if waiting else []
        if waiting and (len(waiting) >= size or waiting[0]._source.due <= time.monotonic()):
            return [waiting.popleft() for _ in range(min(size, len(waiting)))]
        return []

    def _dispatch(self) -> None:
        while len(self._runners) < self._work.concurrency:
            records = self._take()
            if not records:
                self._wait_for_batch()
                return
            self._start(_Runner(records))

    def _wait_for_batch(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._waiting:
            delay = self._waiting[0]._source.due - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)

    def _start(self, runner: _Runner) -> None:
        # A task that is cancelled before its first step runs none of its own code.
        def finish(task: asyncio.Task[None]) -> None:
            self._runners.remove(runner)
            if runner.records:
                self._fail(
                    runner, asyncio.CancelledError() if task.cancelled() else task.exception()
                )
            self._dispatch()

        self._runners.add(runner)
        runner.task = asyncio.create_task(self._run(runner))
        runner.task.add_done_callback(finish)

    async def _run(self, runner: _Runner) -> None:
        work, writer = self._work, self._writer
        handler, is_batched = work.handler, work.batch_size is not None
        while records := runner.records:
            runner.began = time.monotonic()
            argument = list(records) if is_batched else records[0]
            if work.threads:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(work.threads, handler, argument)
                result = await result if inspect.isawaitable(result) else result
            else:
                result = await handler(argument)
            if result is None:
                for record in records:
                    writer.ack(record._message.id)
            else:
                ack = pb.Ack(ids=_ids(records), produce=produce_requests(_outputs(result)))
                writer.send(pb.SubscribeRequest(ack=ack))
            runner.records = [] if runner.is_revoked or runner.is_overdue else self._take()

    def _fail(self, runner: _Runner, error: BaseException | None) -> None:
        ids = _ids(runner.records)
        if runner.is_revoked:
            self._writer.send(pb.SubscribeRequest(release=pb.Release(ids=ids)))
            return
        if runner.is_overdue:
            error = TimeoutError("the handler took longer than max_processing_time")
        log.warning("the handler failed on %r", runner.records[0], exc_info=error)
        nack = pb.Nack(ids=ids, reason=repr(error))
        if isinstance(error, Nack):
            nack.dead_letter = error.dead_letter and self._work.has_dead_letters
            if error.delay is not None:
                nack.delay.CopyFrom(duration(min(max(error.delay, 0), 24 * 3600)))
        self._writer.send(pb.SubscribeRequest(nack=nack))


def _ids(records: Iterable[Record]) -> list[int]:
    return [record._message.id for record in records]


def _is_in(partitions: Partitions, record: Record) -> bool:
    return (record._source.topic, record._source.partition) in partitions


def _outputs(result: object) -> list[Output]:
    items = list(result) if isinstance(result, Iterable) else [result]
    outputs = [item for item in items if isinstance(item, Output)]
    if len(outputs) < len(items):
        raise TypeError(f"a handler returns None or Outputs, not {type(result).__name__}")
    return outputs
