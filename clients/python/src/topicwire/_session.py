"""One Subscribe stream, from Open to its end."""

import asyncio
import copy
import logging
from collections.abc import Iterable

import grpc
from topicwire._errors import TopicwireError
from topicwire._lanes import Partitions
from topicwire._log import log
from topicwire._pool import Pool, Work
from topicwire._writer import Call, Writer
from topicwire.v1 import common_pb2
from topicwire.v1 import consumer_pb2 as pb

_DEFAULT_ACK_TIMEOUT = 300


class Session:
    def __init__(self, open_: pb.Open, work: Work) -> None:
        """It keeps a broadcast's offsets in `open_`, for the next session."""
        self.is_open = False
        self.has_sent_close = False
        # The consumer must end with this, however the stream ends.
        self.fault: Exception | None = None
        self._open = open_
        self._work = work
        self._writer = Writer()
        self._pool = Pool(work, self._writer, self._end)
        self._offsets = {(it.topic, it.partition): copy.copy(it) for it in open_.start_offsets}

    async def run(self, call: Call, stop: asyncio.Event) -> None:
        self._writer.send(pb.SubscribeRequest(open=self._open))
        helpers = [
            self._writer.run(call),
            self._extend(),
            self._watch(),
            self._close_at(stop, call),
        ]
        tasks = [asyncio.create_task(helper) for helper in helpers]
        try:
            async for event in call:
                self._on_event(event)
        except asyncio.CancelledError:
            # Only `_close_at` cancels a call that has yet to open.
            if self.is_open or not stop.is_set():
                raise
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            # Only now, since a protobuf message never frees what it has once held.
            del self._open.start_offsets[:]
            self._open.start_offsets.extend(self._offsets.values())
            await self._pool.stop()

    async def _extend(self) -> None:
        timeout = self._open.window.ack_timeout.ToMilliseconds() / 1000 or _DEFAULT_ACK_TIMEOUT
        while True:
            await asyncio.sleep(timeout / 3)
            self._pool.extend()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._work.watchdog.interval)
            if self.is_open:
                self._pool.watch()

    async def _close_at(self, stop: asyncio.Event, call: Call) -> None:
        await stop.wait()
        if self.is_open:
            self._close()
        else:
            call.cancel()

    def _end(self, fault: Exception) -> None:
        self.fault = self.fault or fault
        self._close()

    def _close(self) -> None:
        """The server answers with Revoking, at which the pool releases the records that wait."""
        if not self.has_sent_close:
            self.has_sent_close = True
            self._pool.halt()
            self._writer.send(pb.SubscribeRequest(close=pb.Close()))

    def _on_event(self, event: pb.SubscribeResponse) -> None:
        match event.WhichOneof("event"):
            case "batch":
                self._pool.add(event.batch)
            case "opened":
                if "order" not in event.opened.features:
                    fault = "the server is older than this library; upgrade the server first"
                    raise TopicwireError(grpc.StatusCode.FAILED_PRECONDITION, "", fault)
                self.is_open = True
                log.info("opened the session %s", event.opened.session_id)
            case "revoking":
                self._pool.release(_keys(event.revoking.partitions))
            case "revoked":
                self._pool.revoke(_keys(event.revoked.partitions))
            case "notice":
                problem = event.notice.problem
                level = logging.INFO if problem.reason == "CIRCUIT_CLOSED" else logging.WARNING
                log.log(level, "%s: %s", problem.reason, problem.message)
            case "reply" if event.reply.HasField("problem"):
                problem = event.reply.problem
                log.error("a command was refused: %s: %s", problem.reason, problem.message)
            case "assigned" | "committed" | "topics_matched" if self._open.HasField("broadcast"):
                self._track_offsets(event)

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


def _keys(partitions: Iterable[common_pb2.TopicPartition]) -> Partitions:
    return {(it.topic, it.partition) for it in partitions}
