"""Keeps handlers that never yield from starving the event loop."""

import asyncio
import math
import time
from collections.abc import Callable

_LONGEST_HOLD = 0.01
_SHORTEST_TURN = 0.001
_LONGEST_TURN = 0.02
# A longer hold lets more writes and events pile up, so it earns a longer turn.
_TURN_SHARE = 0.02


class Turns:
    """A timer that fires in time shows that the loop runs, so handlers that yield never pause."""

    def __init__(self, resume: Callable[[], None]) -> None:
        self._resume = resume
        self._deadline = math.inf

    def is_due(self) -> bool:
        """While it is, no call may begin. `resume` is called when the loop has had its turn."""
        return time.monotonic() > self._deadline

    def may_begin(self, now: float) -> bool:
        if self._deadline == math.inf:
            self._deadline = now + _LONGEST_HOLD
            asyncio.get_running_loop().call_later(_LONGEST_HOLD / 2, self._check)
        return now <= self._deadline

    def _check(self) -> None:
        lateness = time.monotonic() - self._deadline
        if lateness <= 0:
            self._deadline = math.inf
            return
        # gRPC reports from a thread of its own, so a bare yield would see nothing.
        turn = min(max(lateness * _TURN_SHARE, _SHORTEST_TURN), _LONGEST_TURN)
        asyncio.get_running_loop().call_later(turn, self._end)

    def _end(self) -> None:
        self._deadline = math.inf
        self._resume()
