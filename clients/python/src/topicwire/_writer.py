"""The one task that writes to a session's stream."""

import asyncio
import contextlib
from collections import deque

import grpc
from topicwire._takeover import Journal
from topicwire.v1 import consumer_pb2 as pb

Call = grpc.aio.StreamStreamCall[pb.SubscribeRequest, pb.SubscribeResponse]


class Writer:
    """It keeps the order of answers, which the server judges by. The window bounds what waits."""

    def __init__(self, journal: Journal | None) -> None:
        self._journal = journal
        self._acks: list[int] = []
        self._requests: deque[pb.SubscribeRequest] = deque()
        self._has_work = asyncio.Event()

    def ack(self, record_id: int) -> None:
        if not self._acks:
            self._has_work.set()
        self._acks.append(record_id)

    def send(self, request: pb.SubscribeRequest) -> None:
        self._queue_acks()
        self._requests.append(request)
        self._has_work.set()

    def clear(self) -> None:
        """Drops the commands that the last stream has not taken. The journal keeps the acks."""
        self._queue_acks()
        self._requests.clear()

    async def run(self, call: Call) -> None:
        task = asyncio.current_task()

        def stop(_: object) -> None:
            if task:
                task.cancel()

        # If a write failed after the stream's end, grpcio would replace the server's status with
        # INTERNAL, and a stop whose commit was stored would seem to have failed.
        call.add_done_callback(stop)
        # The reader learns why a stream has ended.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while await self._has_work.wait():
                self._has_work.clear()
                self._queue_acks()
                while self._requests:
                    await call.write(self._requests.popleft())

    def _queue_acks(self) -> None:
        if self._acks:
            self._requests.append(pb.SubscribeRequest(ack=pb.Ack(ids=self._acks)))
            if self._journal:
                self._journal.acked_ids += self._acks
            self._acks.clear()
