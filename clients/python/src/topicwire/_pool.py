"""Runs handlers on the records of one member, and says what has become of each."""

import asyncio
import contextvars
import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from topicwire._failures import Failures
from topicwire._lanes import Lanes, Partitions, is_in
from topicwire._log import log
from topicwire._outputs import WrongReturn, build_ack
from topicwire._records import Record, delivery_ids
from topicwire._threads import Threads
from topicwire._turns import Turns
from topicwire._watchdog import GRACE, Runner, Watchdog
from topicwire._writer import Writer
from topicwire.v1 import consumer_pb2 as pb

# For so many seconds a runner may go on in one lane, and on its thread.
_STAY = 0.005


@dataclass
class Work:
    """What the pools of one consumer share."""

    handler: Callable[[Any], Any]
    # Each call begins in a copy of it.
    context: contextvars.Context
    # Unset for a coroutine function.
    threads: Threads | None
    concurrency: int
    is_ordered: bool
    # Unset if the handler takes one record, and not a list.
    batch_size: int | None
    batch_wait: float
    failures: Failures
    watchdog: Watchdog
    is_paused: bool = False
    is_stopping: bool = False


class Pool:
    """The writer's lock guards it. Callers hold that for the methods that do not take it."""

    def __init__(self, work: Work, writer: Writer, end: Callable[[Exception], None]) -> None:
        """The pool calls `end` with a fault that must end the consumer."""
        self._work = work
        self._writer = writer
        self._lock = writer.lock
        self._end = end
        self._lanes = Lanes(work.is_ordered, work.batch_size or 1, work.batch_wait)
        self._turns = Turns(self.dispatch)
        self._runners: set[Runner] = set()
        # This many of the runners have yet to take their first records.
        self._starting = 0
        self._held = work.threads.held if work.threads else set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_halted = False
        self._is_suspended = False
        if work.threads:
            work.threads.on_free = self.dispatch

    def add(self, batch: pb.Batch) -> None:
        self._lanes.add(batch)
        self.dispatch()

    def release(self, partitions: Partitions) -> None:
        """Gives back the records that no handler has begun."""
        self._send_release(self._lanes.remove(partitions))

    def revoke(self, partitions: Partitions) -> None:
        self.release(partitions)
        self._lanes.forget(partitions)
        for runner in self._runners:
            if not runner.is_revoked and any(is_in(partitions, it) for it in runner.records):
                fault = "it has outlasted a rebalance or a stop"
                log.warning("cancelling the handler of %r: %s", runner.records[0], fault)
                runner.revoke()
                runner.cancel()

    def works_on(self, partitions: Partitions) -> bool:
        with self._lock:
            runners = self._runners | self._held
            return any(is_in(partitions, it) for runner in runners for it in runner.records)

    def extend(self) -> None:
        """Restarts the ack timeout of every record that is still to be answered."""
        with self._lock:
            if ids := delivery_ids(self._lanes.waiting()) + self.held_ids():
                self._writer.send(pb.SubscribeRequest(extend=pb.Extend(ids=ids)))

    def held_ids(self) -> list[int]:
        """The records that handlers work on, even if they have been cancelled."""
        return delivery_ids([record for runner in self._runners for record in runner.records])

    def drop_waiting(self) -> None:
        """They need no answer, since the next session sends them again."""
        with self._lock:
            self._lanes.clear()

    def suspend(self) -> None:
        """Cancels every handler, and begins no call until `resume`."""
        self._is_suspended = True
        with self._lock:
            for runner in self._runners:
                # One without records has yet to start, or is ending, and so needs only the flag.
                if runner.records and not runner.is_revoked:
                    runner.cancel()
                runner.revoke()

    def resume(self) -> None:
        self._is_suspended = False
        self.dispatch()

    def watch(self) -> None:
        for runner in self._work.watchdog.check(self._runners | self._held):
            if runner in self._runners:
                self._fail(runner, None)
                self._abandon(runner)
        if sum(runner.is_given_up for runner in self._held) >= self._work.concurrency:
            fault = "no thread is left: each is held by a call that has passed max_processing_time"
            self._end(RuntimeError(fault))
        self.dispatch()

    def halt(self) -> None:
        """No call begins after this."""
        self._is_halted = True
        self.end_stays()
        if self._timer:
            self._timer.cancel()

    def end_stays(self) -> None:
        """Each runner asks the pool before its next call. Any thread may call this."""
        with self._lock:
            for runner in list(self._runners):
                runner.stays_until = -math.inf

    async def stop(self) -> None:
        """Waits for the handlers, so that they do not run beside those of the next session."""
        self.halt()
        for runner in self._runners:
            runner.revoke()
            runner.cancel()
        tasks = [runner.task for runner in self._runners if runner.task]
        if tasks and (await asyncio.wait(tasks, timeout=GRACE))[1]:
            log.warning("handlers are still running after their session has ended")
            for runner in list(self._runners):
                self._abandon(runner)

    def _begins_nothing(self) -> bool:
        return self._is_halted or self._work.is_paused or self._work.is_stopping

    def _abandon(self, runner: Runner) -> None:
        self._runners.remove(runner)
        if runner.is_on_thread:
            self._held.add(runner)

    def dispatch(self) -> None:
        room = self._work.concurrency - len(self._runners) - len(self._held)
        if room <= 0 or self._is_suspended or self._begins_nothing() or self._turns.is_due():
            return
        if self._timer:
            self._timer.cancel()
        with self._lock:
            delay, calls = self._lanes.due() - time.monotonic(), self._lanes.count_calls()
        if delay <= 0:
            for _ in range(min(room, calls - self._starting)):
                self._start(Runner())
        elif delay < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay, self.dispatch)

    def _start(self, runner: Runner) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._runners.discard(runner)
            # KeyboardInterrupt and SystemExit have already left the loop, and need no report.
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._end(error)
            self.dispatch()

        self._runners.add(runner)
        self._starting += 1
        runner.task = asyncio.create_task(self._run(runner), context=self._work.context.copy())
        runner.task.add_done_callback(finish)

    async def _run(self, runner: Runner) -> None:
        """A runner takes records only as it begins them, so it holds none while the loop turns."""
        self._starting -= 1
        handler, threads = self._work.handler, self._work.threads
        # A context variable that one call has set must not reach the next, which gets a new task.
        while contextvars.copy_context() == self._work.context and self._take(runner):
            calls = self._calls(runner)
            try:
                if threads:
                    await self._call_on_thread(threads, runner, calls)
                    continue
                for argument in calls:
                    if (result := await handler(argument)) is not None:
                        runner.ack = build_ack(delivery_ids(runner.records), result)
            except (KeyboardInterrupt, SystemExit) as error:
                log.error(
                    "%r ends the program while it handles %r",
                    error,
                    next(iter(runner.records), None),
                )
                self.halt()
                raise
            except BaseException as error:
                with self._lock:
                    if runner.records and not runner.is_given_up:
                        self._fail(runner, error)
                        # Its thread may still be in the call.
                        runner.records, runner.is_given_up = (), True
                # The next call gets a new task, since this one may have been cancelled.
                return

    def _take(self, runner: Runner) -> bool:
        with self._lock:
            runner.since = now = time.monotonic()
            if self._begins_nothing() or runner.is_revoked or runner.overdue_at:
                return False
            if not (self._work.threads or self._turns.may_begin(now)):
                return False
            runner.records, runner.lanes = self._lanes.take()
            if self._work.batch_size is None:
                runner.stays_until = now + _STAY
            elif runner.records:
                # The last call may have freed several lanes, and a short batch needs its timer.
                self.dispatch()
            return bool(runner.records)

    def _calls(self, runner: Runner) -> Iterator[object]:
        """Yields each call's argument, and acks that call when it is resumed.

        Quick calls follow each other in one lane, since choosing a lane costs more than they do.
        """
        acked_ids, clock = self._writer.acked_ids, time.monotonic
        context, copy_context = self._work.context, contextvars.copy_context
        if self._work.batch_size is not None:
            yield list(runner.records)
        else:
            (record,), (lane,) = runner.records, runner.lanes
            waiting, round_ = lane.records, lane.round
            # Only `Lanes.take` may empty a lane that others share.
            kept = 0 if self._work.is_ordered else 1
            yield record
            while len(waiting) > kept and (now := clock()) < runner.stays_until:
                if lane.round != round_ or copy_context() != context:
                    break
                if acked_ids and not runner.ack:
                    acked_ids.append(record._id)
                else:
                    self._ack(runner)
                record = waiting.popleft()
                runner.records, runner.since = (record,), now
                yield record
        if not runner.is_given_up:
            self._ack(runner)
            runner.records = ()
            self._lanes.finish(runner.lanes, True)

    def _ack(self, runner: Runner) -> None:
        if runner.ack:
            self._writer.send_ack(*runner.ack)
            runner.ack = None
        else:
            self._writer.acked_ids += delivery_ids(runner.records)
            self._writer.wake()

    async def _call_on_thread(
        self, threads: Threads, runner: Runner, calls: Iterator[object]
    ) -> None:
        handler, lock = self._work.handler, self._lock

        def call_each() -> object:
            while True:
                with lock:
                    if not (runner.records and (argument := next(calls, None))):
                        return None
                if (result := handler(argument)) is not None:
                    if inspect.isawaitable(result):
                        return result
                    # A generator does its work only as it is read, which must not block the loop.
                    runner.ack = build_ack(delivery_ids(runner.records), result)

        awaitable = await threads.call(runner, partial(self._work.context.copy().run, call_each))
        if inspect.isawaitable(awaitable) and not runner.is_given_up:
            runner.ack = build_ack(delivery_ids(runner.records), await awaitable)
            with lock:
                runner.stays_until = -math.inf
                next(calls, None)

    def _fail(self, runner: Runner, error: BaseException | None) -> None:
        self._lanes.finish(runner.lanes, False)
        if type(error) is WrongReturn:
            # Close goes first, or the server would send the released records again.
            self._end(TypeError(str(error)))
            self._send_release(runner.records)
        elif runner.is_revoked:
            self._send_release(runner.records)
        else:
            if error is None or runner.overdue_at:
                error = TimeoutError("the handler took longer than max_processing_time")
            self._writer.send(self._work.failures.report(runner.records, error))

    def _send_release(self, records: Sequence[Record]) -> None:
        if records:
            self._writer.send(pb.SubscribeRequest(release=pb.Release(ids=delivery_ids(records))))
