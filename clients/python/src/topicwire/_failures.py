"""Turns what a handler has raised into a Nack and a line of the log. Any error may be malformed."""

import contextlib
import logging
import traceback
from collections.abc import Sequence

from topicwire._errors import Nack
from topicwire._log import LogLimit, log
from topicwire._records import Record, delivery_ids
from topicwire._subscription import duration
from topicwire.v1 import consumer_pb2 as pb

_MAX_REASON_BYTES = 2048
_MAX_DELAY = 24 * 3600


class Failures:
    """A consumer has one, so that a new session brings no new burst of lines."""

    def __init__(self, open_: pb.Open, is_batched: bool) -> None:
        self._has_dead_letters = bool(open_.retry.dead_letter_topic) or open_.HasField("queue")
        self._is_batched = is_batched
        self._failure_lines = LogLimit()
        self._dead_letter_lines = LogLimit()

    def report(self, records: Sequence[Record], error: BaseException) -> pb.SubscribeRequest:
        # A TaskGroup wraps what its tasks raise.
        while type(error) is ExceptionGroup and len(error.exceptions) == 1:
            error = error.exceptions[0]
        nack = pb.Nack(ids=delivery_ids(records), reason=_reason(error), as_batch=self._is_batched)
        # A choice that makes no sense, such as a delay that is NaN, is left to the retry policy.
        with contextlib.suppress(Exception):
            if isinstance(error, Nack):
                nack.dead_letter = bool(error.dead_letter)
                if self._is_batched and error.record is not None and error.record in records:
                    nack.culprit_id = error.record._id
                if error.delay is not None:
                    nack.delay.CopyFrom(duration(min(max(error.delay, 0), _MAX_DELAY)))
        named = [it for it in records if it._id == nack.culprit_id] or records
        subject = repr(named[0]) + (f" and {len(named) - 1} more" if len(named) > 1 else "")
        if (ending := self._failure_lines.admit()) is not None:
            _log_failure(f"the handler failed on {subject}{ending}", nack.reason, error)
        if nack.dead_letter and not self._has_dead_letters:
            nack.dead_letter = False
            line = "there is no dead-letter topic for %s, so the record is retried"
            self._dead_letter_lines.log(logging.ERROR, line, subject)
        return pb.SubscribeRequest(nack=nack)


def _reason(error: BaseException) -> str:
    try:
        return _cut(repr(error))
    except BaseException:
        return _cut(f"{type(error).__name__}, whose text cannot be made")


def _cut(text: str) -> str:
    data = text[:_MAX_REASON_BYTES].encode(errors="backslashreplace")
    return data[:_MAX_REASON_BYTES].decode(errors="ignore")


def _log_failure(line: str, reason: str, error: BaseException) -> None:
    try:
        parts = traceback.format_exception(error)
    except BaseException:
        log.warning("%s: %s", line, reason)
        return
    if all(_cut(part) == part for part in parts):
        log.warning("%s", line, exc_info=error)
    else:
        log.warning("%s\n%s", line, "\n".join(_cut(part).rstrip() for part in parts))
