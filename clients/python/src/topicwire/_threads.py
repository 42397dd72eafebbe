"""Runs a plain function for a consumer, through all of its sessions."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from topicwire._watchdog import Runner

# A future refuses some exceptions, such as StopIteration, so the error travels as a result.
_Outcome = tuple[object, BaseException | None]
_Job = tuple[Runner, Callable[[], object], asyncio.Future[_Outcome]]


class Threads:
    """The threads are daemons, since an executor's would let a hung call keep the process alive."""

    def __init__(self) -> None:
        # These runners have left their pools, but each still takes up a thread.
        self.held: set[Runner] = set()
        # The present pool sets this, to hear when one of those has returned.
        self.on_free: Callable[[], None] = lambda: None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._started = 0
        self._busy = 0

    async def call(self, runner: Runner, function: Callable[[], object]) -> object:
        """The call never waits for a thread, so the pool must limit how many it makes at once."""
        if self._busy == self._started:
            name = f"topicwire_{self._started}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._started += 1
        future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._busy += 1
        runner.is_on_thread, runner.since = True, math.inf
        self._jobs.put((runner, function, future))
        try:
            result, error = await future
        finally:
            runner.is_on_thread = False
        if runner in self.held:
            self.held.remove(runner)
            self.on_free()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._run(*job)
            # An idle thread must not keep its last records alive.
            del job

    def _run(
        self, runner: Runner, function: Callable[[], object], future: asyncio.Future[_Outcome]
    ) -> None:
        runner.since = time.monotonic()
        outcome: _Outcome
        try:
            outcome = function(), None
        except BaseException as error:
            outcome = None, error
        # The loop may have been closed meanwhile.
        with contextlib.suppress(RuntimeError):
            future.get_loop().call_soon_threadsafe(self._finish, future, outcome)

    def _finish(self, future: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
        self._busy -= 1
        if not future.done():
            future.set_result(outcome)
