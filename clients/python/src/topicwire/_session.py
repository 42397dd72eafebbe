"""One Subscribe stream, from Open to its end."""

import asyncio
import copy
from collections.abc import Awaitable, Callable

import grpc
from topicwire._errors import TopicwireError
from topicwire._log import log
from topicwire._member import Member
from topicwire._status import Status, keys
from topicwire._writer import Call
from topicwire.v1 import consumer_pb2 as pb

_DEFAULT_ACK_TIMEOUT = 300
_PROBES_APART = 0.2


class Session:
    def __init__(
        self, open_: pb.Open, member: Member, status: Status, probe: Callable[[], Awaitable[bool]]
    ) -> None:
        """Where no commit says where to go on, it keeps offsets in `open_` for the next session.

        `probe` says whether an instance answers on a new connection.
        """
        self.is_open = False
        self.has_sent_close = False
        self.has_moved = False
        self._was_silent = False
        self._open = open_
        self._member = member
        self._status = status
        self._resumes = open_.WhichOneof("membership") in ("broadcast", None)
        self._probe = probe
        self._writer = member.writer
        self._pool = member.pool
        self._must_move = asyncio.Event()
        self._offsets = {(it.topic, it.partition): copy.copy(it) for it in open_.start_offsets}

    async def run(self, call: Call, address: str) -> None:
        member = self._member
        member.begin_stream(self._open, self._status.partitions)
        member.lease.begin_stream(lambda: self._leave_silent(call))
        helpers = [self._writer.run(call), self._extend(), self._move(call), self._close_at(call)]
        tasks = [asyncio.create_task(helper) for helper in helpers]
        try:
            await call.initial_metadata()
            member.lease.on_headers()
            async for event in call:
                with self._writer.lock:
                    self._on_event(event)
                member.lease.renew()
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            if self.is_open or not member.is_stopping():
                fault = f"{address}: it {'is stopping' if self.has_moved else 'does not answer'}"
                raise TopicwireError(grpc.StatusCode.UNAVAILABLE, "", fault) from None
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            member.close = None
            self._status.end_stream()
            member.lease.end_stream(self._was_silent)
            self._pool.drop_waiting()
            # Only now, since a protobuf message never frees what it has once held.
            del self._open.start_offsets[:]
            self._open.start_offsets.extend(self._offsets.values())

    async def _extend(self) -> None:
        timeout = self._open.window.ack_timeout.ToMilliseconds() / 1000 or _DEFAULT_ACK_TIMEOUT
        while True:
            await asyncio.sleep(timeout / 3)
            self._pool.extend()

    async def _move(self, call: Call) -> None:
        await self._must_move.wait()
        while not await self._probe():  # noqa: ASYNC110
            await asyncio.sleep(_PROBES_APART)
        self.has_moved = call.cancel()

    def _leave_silent(self, call: Call) -> None:
        self._was_silent = call.cancel()

    async def _close_at(self, call: Call) -> None:
        await self._member.stopping()
        if not self.is_open:
            call.cancel()
        elif not call.cancelled():
            self._close()

    def _close(self) -> None:
        """The server answers with Revoking, at which the pool releases the records that wait."""
        if not self.has_sent_close:
            self.has_sent_close = True
            self._pool.halt()
            self._writer.send(pb.SubscribeRequest(close=pb.Close()))

    def _on_event(self, event: pb.SubscribeResponse) -> None:
        journal = self._member.journal
        match event.WhichOneof("event"):
            case "batch":
                if journal:
                    journal.receipts += event.batch.receipt
                self._pool.add(event.batch)
            case "checkpoint" if journal:
                journal.checkpoint(event.checkpoint)
            case "move":
                self._must_move.set()
            case "opened":
                if "readiness" not in event.opened.features:
                    fault = "the server is older than this library; upgrade the server first"
                    raise TopicwireError(grpc.StatusCode.FAILED_PRECONDITION, "", fault)
                self.is_open = True
                self._member.close = self._close
                self._member.lease.grant(event.opened.lease.ToMilliseconds() / 1000)
                log.info("opened the session %s", event.opened.session_id)
            case "revoking":
                self._pool.release(keys(event.revoking.partitions))
            case "drained":
                self._pool.revoke(keys(event.drained.partitions))
            case "revoked":
                self._pool.revoke(keys(event.revoked.partitions))
            case "assigned" | "committed" | "topics_matched" if self._resumes:
                self._track_offsets(event)
        self._status.on_event(event)

    def _track_offsets(self, event: pb.SubscribeResponse) -> None:
        removed = set(event.topics_matched.removed)
        offsets = {key: it for key, it in self._offsets.items() if it.topic not in removed}
        offsets.update({(it.topic, it.partition): it for it in event.assigned.partitions})
        for committed in event.committed.offsets:
            key = (committed.topic, committed.partition)
            committed.topic_id = offsets[key].topic_id if key in offsets else ""
            offsets[key] = committed
        self._offsets = offsets
        if event.HasField("assigned"):
            # A partition that is not listed was created meanwhile.
            self._open.start.earliest = True
            self._open.last = 0
