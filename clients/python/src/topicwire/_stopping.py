"""Turns SIGTERM, and the cancellation of a task, into a graceful stop."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator

_stops: set[asyncio.Event] = set()


async def run_until_stopped(work: Callable[[asyncio.Event], Coroutine[None, None, None]]) -> None:
    """A second cancellation ends `work` at once."""
    stop = asyncio.Event()
    task = asyncio.create_task(work(stop))
    with _set_on_sigterm(stop):
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            stop.set()
            await task
            raise


@contextlib.contextmanager
def _set_on_sigterm(stop: asyncio.Event) -> Iterator[None]:
    # A framework that handles the signal itself cancels its tasks.
    is_free = bool(_stops) or signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()

    def stop_all(*_: object) -> None:
        for each in _stops:
            loop.call_soon_threadsafe(each.set)

    signal.signal(signal.SIGTERM, stop_all)
    _stops.add(stop)
    try:
        yield
    finally:
        _stops.remove(stop)
        if not _stops:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
