"""Turns SIGTERM into a graceful stop of the consumers that a program awaits with `consume`.

The signal would have ended the program. So if the program runs on once those consumers have
stopped, and the tasks that awaited them have ended, the signal is raised again.
"""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from topicwire._consumer import Consumer

# A program that has gathered several consumers has this long to clean up after them.
_CLEAN_UP_TIME = 3

_consumers: set[Consumer] = set()
# After SIGTERM: the tasks that the process stays alive for.
_awaited: set[asyncio.Task[Any]] = set()
_was_signalled = False
_forking = threading.local()


@contextlib.contextmanager
def stop_on_sigterm(consumer: Consumer) -> Iterator[None]:
    # A framework that handles the signal itself cancels its tasks.
    is_free = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    if _was_signalled:
        # A loop would otherwise start the consumer again.
        consumer.stop()
        _raise_again()
    signal.signal(signal.SIGTERM, _on_sigterm)
    _consumers.add(consumer)
    try:
        yield
    finally:
        _consumers.discard(consumer)
        if not _consumers:
            _restore()
        if _was_signalled and (task := asyncio.current_task()):
            _awaited.add(task)
            task.add_done_callback(_on_caller_done)


def _on_sigterm(*_: object) -> None:
    global _was_signalled
    _was_signalled = True
    for consumer in _consumers:
        consumer.stop()


def _on_caller_done(caller: asyncio.Task[Any]) -> None:
    _awaited.discard(caller)
    # It is a task, so that `asyncio.run` cancels it when the program ends by itself.
    _awaited.add(ending := asyncio.create_task(asyncio.sleep(_CLEAN_UP_TIME)))
    ending.add_done_callback(_on_time_up)


def _on_time_up(ending: asyncio.Task[None]) -> None:
    _awaited.discard(ending)
    if not ending.cancelled() and not _awaited:
        _raise_again()


def _raise_again() -> None:
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.raise_signal(signal.SIGTERM)


def _restore() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _before_fork() -> None:
    """Python discards a signal that reaches a child before the child has run its hooks."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


# A forked child has no consumers, and SIGTERM must end it. Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
