import logging
import time

log = logging.getLogger("topicwire")

_BURST = 5
_INTERVAL = 10


class LogLimit:
    """Lets a burst of lines through, and then one in each interval."""

    def __init__(self) -> None:
        self._credit: float = _BURST
        self._counted_at = time.monotonic()
        self._left_out = 0

    def admit(self) -> str | None:
        """Returns the words to end the line with, or None if the line must be left out."""
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._counted_at) / _INTERVAL, _BURST)
        self._counted_at = now
        if self._credit < 1:
            self._left_out += 1
            return None
        self._credit -= 1
        left_out, self._left_out = self._left_out, 0
        return f" ({left_out} more like this were left out)" if left_out else ""

    def log(self, level: int, message: str, *arguments: object) -> None:
        if (ending := self.admit()) is not None:
            log.log(level, message + ending, *arguments)
