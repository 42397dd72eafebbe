"""Runs a consumer's callbacks one after another, in the order of their events."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from topicwire._log import log
from topicwire._partitions import Assignment, Notice, Partition
from topicwire._pool import Pool
from topicwire._subscription import Subscription
from topicwire._watchdog import GRACE
from topicwire.v1 import consumer_pb2 as pb

# Notices are left out while this many calls wait. The log has them all.
_MAX_WAITING = 1000
_POLL_INTERVAL = 0.01


class Callbacks:
    def __init__(
        self,
        options: Subscription,
        uses_threads: bool,
        send: Callable[[pb.SubscribeRequest], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._options = options
        self._uses_threads = uses_threads
        self._send = send
        self._on_failure = on_failure
        self._waiting: deque[Callable[[], Awaitable[object]]] = deque()
        self._task: asyncio.Task[None] | None = None
        # `on_assigned` has succeeded for these, and `on_revoked` has not been called since.
        self._held: set[Partition] = set()
        # The server keeps each of these back for the Confirm with this id.
        self._draining: dict[Partition, int] = {}
        # It is set if the last call of `on_revoked` has failed, or has yet to return.
        self._unsaved: BaseException | None = None

    def on_assigned(self, assigned: list[Assignment], confirm_id: int) -> None:
        if confirm_id:
            self._enqueue(partial(self._assign, assigned, confirm_id))

    def on_revoked(self, partitions: frozenset[Partition], confirm_id: int, pool: Pool) -> None:
        """Without a `confirm_id` the partitions have already moved."""
        for partition in partitions:
            if confirm_id:
                self._draining[partition] = confirm_id
            else:
                self._draining.pop(partition, None)
        if confirm_id or self._held or self._task:
            self._enqueue(partial(self._revoke, partitions, confirm_id, pool))

    def on_topics(self, topics: list[str]) -> None:
        if self._options.get("on_topics"):
            self._enqueue(partial(self._call, "on_topics", topics))

    def on_notice(self, notice: Notice) -> None:
        if self._options.get("on_notice") and len(self._waiting) < _MAX_WAITING:
            self._enqueue(partial(self._call, "on_notice", notice))

    def end_drains(self) -> None:
        self._draining.clear()

    async def finish(self) -> BaseException | None:
        """Waits for the last calls. Returns an error unless the last `on_revoked` has succeeded."""
        if task := self._task:
            try:
                await asyncio.wait([task], timeout=GRACE)
            finally:
                self._waiting.clear()
                task.cancel()
        return self._unsaved

    def _enqueue(self, job: Callable[[], Awaitable[object]]) -> None:
        self._waiting.append(job)
        self._task = self._task or asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while self._waiting:
                await self._waiting.popleft()()
        finally:
            self._task = None

    async def _assign(self, assigned: list[Assignment], confirm_id: int) -> None:
        confirm = pb.Confirm(confirm_id=confirm_id)

        def add_offsets(offsets: dict[tuple[str, int], int] | None) -> None:
            for (topic, partition), offset in ({} if offsets is None else offsets).items():
                if offset < 0 or not topic or partition < 0:
                    raise ValueError(f"{topic} {partition} cannot begin at the offset {offset}")
                confirm.offsets.add(topic=topic, partition=partition, offset=offset)

        new = [it for it in assigned if it not in self._held]
        confirm.failed = bool(new and await self._call("on_assigned", new, then=add_offsets))
        if not confirm.failed:
            self._held.update(Partition(*it) for it in new)
        self._send(pb.SubscribeRequest(confirm=confirm))

    async def _revoke(self, partitions: frozenset[Partition], confirm_id: int, pool: Pool) -> None:
        if held := partitions & self._held:
            self._held -= held
            self._unsaved = TimeoutError("on_revoked has not returned")
            # The handlers that are left have been cancelled.
            deadline = time.monotonic() + GRACE
            while pool.works_on(held) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL)
            is_lost = any(self._draining.get(it) != confirm_id for it in held)
            self._unsaved = await self._call("on_revoked", sorted(held), is_lost)
        if confirm_id:
            self._send(pb.SubscribeRequest(confirm=pb.Confirm(confirm_id=confirm_id)))

    async def _call(
        self, name: str, *arguments: object, then: Callable[[Any], None] = lambda _: None
    ) -> BaseException | None:
        """Returns the callback's error, if it has failed."""
        callback: Any = self._options.get(name)
        if not callback:
            return None
        try:
            if self._uses_threads and not inspect.iscoroutinefunction(callback):
                result = await asyncio.to_thread(callback, *arguments)
            else:
                result = callback(*arguments)
            then(await result if inspect.isawaitable(result) else result)
        except (Exception, asyncio.CancelledError) as error:
            if self._task and self._task.cancelling():
                raise
            log.error("%s has failed", name, exc_info=error)
            self._on_failure(error)
            return error
        return None
