"""Runs handlers on the records of one member, and says what has become of each."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Work:
    """What the pools of one consumer share."""

    handler: Callable[[Any], Any]
    # Unset for a coroutine function.
    threads: Threads | None
    concurrency: int
    is_ordered: bool
    # Unset if the handler takes one record, and not a list.
    batch_size: int | None
    batch_wait: float
    failures: Failures
    watchdog: Watchdog


class Pool:
    def __init__(self, work: Work, writer: Writer, end: Callable[[Exception], None]) -> None:
        """The pool calls `end` with a fault that must end the consumer."""
        self._work = work
        self._writer = writer
        self._end = end
        self._lanes = Lanes(work.is_ordered, work.batch_size or 1, work.batch_wait)
        self._turns = Turns(self._dispatch)
        self._runners: set[Runner] = set()
        # This many of the runners have yet to take their first records.
        self._starting = 0
        self._held = work.threads.held if work.threads else set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_halted = False
        self._is_suspended = False
        if work.threads:
            work.threads.on_free = self._dispatch

    def add(self, batch: pb.Batch) -> None:
        self._lanes.add(batch)
        self._dispatch()

    def release(self, partitions: Partitions) -> None:
        """Gives back the records that no handler has begun."""
        self._send_release(self._lanes.remove(partitions))

    def revoke(self, partitions: Partitions) -> None:
        self.release(partitions)
        self._lanes.forget(partitions)
        for runner in self._runners:
            if any(is_in(partitions, record) for record in runner.records):
                log.warning("cancelling the handler of %r: its partition moved", runner.records[0])
                runner.is_revoked = True
                runner.cancel()

    def extend(self) -> None:
        """Restarts the ack timeout of every record that is still to be answered."""
        if ids := delivery_ids(self._lanes.waiting()) + self.held_ids():
            self._writer.send(pb.SubscribeRequest(extend=pb.Extend(ids=ids)))

    def held_ids(self) -> list[int]:
        """The records that handlers work on, even if they have been cancelled."""
        return delivery_ids([record for runner in self._runners for record in runner.records])

    def drop_waiting(self) -> None:
        """They need no answer, since the next session sends them again."""
        self._lanes.clear()

    def suspend(self) -> None:
        """Cancels every handler, and begins no call until `resume`."""
        self._is_suspended = True
        for runner in self._runners:
            # One without records has yet to start, or is ending, and so needs only the flag.
            if runner.records and not runner.is_revoked:
                runner.cancel()
            runner.is_revoked = True

    def resume(self) -> None:
        self._is_suspended = False
        self._dispatch()

    def watch(self) -> None:
        for runner in self._work.watchdog.check(self._runners | self._held):
            if runner in self._runners:
                self._fail(runner, None)
                self._abandon(runner)
        if sum(runner.is_given_up for runner in self._held) >= self._work.concurrency:
            fault = "no thread is left: each is held by a call that has passed max_processing_time"
            self._end(RuntimeError(fault))
        self._dispatch()

    def halt(self) -> None:
        """No call begins after this."""
        self._is_halted = True
        if self._timer:
            self._timer.cancel()

    async def stop(self) -> None:
        """Waits for the handlers, so that they do not run beside those of the next session."""
        self.halt()
        for runner in self._runners:
            runner.is_revoked = True
            runner.cancel()
        tasks = [runner.task for runner in self._runners if runner.task]
        if tasks and (await asyncio.wait(tasks, timeout=GRACE))[1]:
            log.warning("handlers are still running after their session has ended")
            for runner in list(self._runners):
                self._abandon(runner)

    def _abandon(self, runner: Runner) -> None:
        self._runners.remove(runner)
        if runner.is_on_thread:
            self._held.add(runner)

    def _dispatch(self) -> None:
        room = self._work.concurrency - len(self._runners) - len(self._held)
        if room <= 0 or self._is_halted or self._is_suspended or self._turns.is_due():
            return
        if self._timer:
            self._timer.cancel()
        delay = self._lanes.due() - time.monotonic()
        if delay <= 0:
            for _ in range(min(room, self._lanes.count_calls() - self._starting)):
                self._start(Runner())
        elif delay < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)

    def _start(self, runner: Runner) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._runners.discard(runner)
            # KeyboardInterrupt and SystemExit have already left the loop, and need no report.
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._end(error)
            self._dispatch()

        self._runners.add(runner)
        self._starting += 1
        runner.task = asyncio.create_task(self._run(runner))
        runner.task.add_done_callback(finish)

    async def _run(self, runner: Runner) -> None:
        """A runner takes records only as it begins them, so it holds none while the loop turns."""
        self._starting -= 1
        work, lanes, writer, turns = self._work, self._lanes, self._writer, self._turns
        handler, threads, is_batched = work.handler, work.threads, work.batch_size is not None
        while not (self._is_halted or runner.is_revoked or runner.overdue_at):
            runner.since = now = time.monotonic()
            if not (threads or turns.may_begin(now)):
                return
            records, runner.lanes = lanes.take()
            if not records:
                return
            runner.records = records
            if is_batched:
                # The last call may have freed several lanes, and a short batch needs its timer.
                self._dispatch()
            argument = list(records) if is_batched else records[0]
            try:
                if threads:
                    result = await threads.call(runner, argument)
                    if inspect.isawaitable(result) and not runner.is_given_up:
                        result = await result
                else:
                    result = await handler(argument)
                if runner.is_given_up:
                    return
                if result is not None and (ack := build_ack(delivery_ids(records), result)):
                    writer.send(ack)
                else:
                    for record in records:
                        writer.ack(record._id)
            except (KeyboardInterrupt, SystemExit) as error:
                log.error("%r ends the program while it handles %r", error, records[0])
                self.halt()
                raise
            except BaseException as error:
                if not runner.is_given_up:
                    self._fail(runner, error)
                    runner.records = ()
                # The next call gets a new task, since this one may have been cancelled.
                return
            runner.records = ()
            lanes.finish(runner.lanes, True)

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
