"""The handle on a running consumer."""

import asyncio
import contextlib
import contextvars
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Self

import grpc
from topicwire._connection import Connector
from topicwire._errors import TopicwireError
from topicwire._failures import Failures
from topicwire._log import log
from topicwire._partitions import Partition
from topicwire._pool import Work
from topicwire._reopening import keep_open
from topicwire._status import Status
from topicwire._subscription import Subscription, build_open, check_arity
from topicwire._threads import Threads
from topicwire._watchdog import Watchdog
from topicwire.v1 import consumer_pb2 as pb

if TYPE_CHECKING:
    from topicwire.otel import Telemetry

_CATCH_UP_RETRY_DELAY = 0.05


class Consumer:
    """`Client.start` returns one. Leaving an `async with` block stops it.

    Any thread may read its properties, and call `pause`, `resume` and `stop`.
    """

    def __init__(
        self,
        connector: Connector,
        handler: Callable[[Any], Any],
        options: Subscription,
        *,
        batches: tuple[int, float] | None,
        connect_timeout: float | None,
        telemetry: "Telemetry | None",
    ) -> None:
        check_arity("a handler", handler, 1)
        size, wait = batches or (None, 0)
        open_ = build_open(options, size)
        self._loop = asyncio.get_running_loop()
        self._work = Work(
            handler=telemetry.wrap(handler, open_) if telemetry else handler,
            context=contextvars.copy_context(),
            threads=None if inspect.iscoroutinefunction(handler) else Threads(),
            concurrency=options.get("concurrency", 1),
            is_ordered=open_.order == pb.ORDER_PARTITION,
            batch_size=size,
            batch_wait=wait,
            failures=Failures(open_, is_batched=size is not None),
            watchdog=Watchdog(options.get("max_processing_time", 3600)),
        )
        self._status = Status(options, uses_threads=self._work.threads is not None)
        self._failure: BaseException | None = None
        give_up_at = time.monotonic() + (math.inf if connect_timeout is None else connect_timeout)
        self._task = asyncio.create_task(self._run(connector, open_, give_up_at))

    @property
    def is_ready(self) -> bool:
        """Whether it has a session that reaches Kafka, and has its partitions, if any."""
        status = self._status
        has_lapsed = status.member is not None and status.member.lease.has_lapsed
        return status.is_ready and not has_lapsed and not status.stop.is_set()

    @property
    def is_running(self) -> bool:
        """It is false once the consumer has stopped or failed, and will not try again."""
        return not self._task.done()

    @property
    def is_paused(self) -> bool:
        return self._work.is_paused

    @property
    def partitions(self) -> list[Partition]:
        return sorted(self._status.partitions)

    @property
    def topics(self) -> list[str]:
        """The topics that match."""
        return sorted(self._status.topics)

    @property
    def last_error(self) -> BaseException | None:
        """The last failure of a session or a callback since the consumer last became ready."""
        return self._status.last_error

    async def caught_up(self) -> None:
        """Returns when every record that its partitions have now is handled.

        It waits through reconnects and rebalances, and raises if the consumer ends first.
        """
        await self._status.skip_earlier_catch_up()
        while self.is_running:
            if await self._status.catch_up():
                return
            await asyncio.wait([self._task], timeout=_CATCH_UP_RETRY_DELAY)
        await self.wait()
        if self._status.stop.is_set():
            fault = "the consumer was stopped before it had caught up"
            raise TopicwireError(grpc.StatusCode.CANCELLED, "", fault)

    def pause(self) -> None:
        """No handler call begins until `resume`. The consumer keeps its partitions."""
        self._work.is_paused = True
        if member := self._status.member:
            member.pool.end_stays()
        self._call_soon(self._apply_pause)

    def resume(self) -> None:
        self._work.is_paused = False
        self._call_soon(self._apply_pause)

    def stop(self) -> Awaitable[None]:
        """Begins a graceful stop. Awaiting the result is `wait`, which a handler must not do."""
        self._work.is_stopping = True
        if member := self._status.member:
            member.pool.end_stays()
        self._call_soon(self._status.stop.set)
        return _Ending(self)

    async def wait(self) -> None:
        """Returns when the consumer has ended, and raises what `Client.consume` would."""
        await asyncio.shield(self._task)
        if self._failure:
            raise self._failure

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A cancellation meanwhile ends the consumer at once."""
        self.stop()
        await self._task
        # The consumer's failure is in the log, and must not hide that of the block.
        if self._failure and (error is None or isinstance(error, asyncio.CancelledError)):
            raise self._failure

    def _call_soon(self, action: Callable[[], None]) -> None:
        # The loop may have been closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(action)

    def _apply_pause(self) -> None:
        self._status.send_pause(self._work.is_paused)
        if member := self._status.member:
            member.pool.dispatch()

    async def _run(self, connector: Connector, open_: pb.Open, give_up_at: float) -> None:
        try:
            await keep_open(connector, open_, self._work, self._status, give_up_at)
        except Exception as error:
            self._failure = error
        finally:
            if self._work.threads:
                self._work.threads.close()
            unsaved = await self._status.callbacks.finish()
        if failure := self._failure or unsaved:
            self._failure = self._status.last_error = failure
            log.error("the consumer has failed, and does not try again: %s", failure)


class _Ending:
    """Unlike a coroutine, it need not be awaited."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer

    def __await__(self) -> Generator[Any, None, None]:
        return self._consumer.wait().__await__()
