"""The one task that writes to a session's stream."""

import asyncio
import contextlib
import threading
from collections import deque

import grpc
from topicwire._takeover import Journal
from topicwire.v1 import consumer_pb2 as pb

Call = grpc.aio.StreamStreamCall[pb.SubscribeRequest, pb.SubscribeResponse]

# So many bytes of Acks share a message. They cannot reach a limit that one alone would not.
_SHARED_BYTES = 128 << 10


class Writer:
    """It keeps the order of answers, which the server judges by. The window bounds what waits."""

    def __init__(self, journal: Journal | None) -> None:
        # It guards the writer and its pool, since a handler's thread acks and takes records.
        self.lock = threading.RLock()
        # The ids that are acked without outputs. Call `wake` when you add the first.
        self.acked_ids: list[int] = []
        self._journal = journal
        self._requests: deque[pb.SubscribeRequest] = deque()
        # How many more bytes of Acks the last of them can take.
        self._room = 0
        self._has_work = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def wake(self) -> None:
        if threading.get_ident() == self._loop_thread:
            self._has_work.set()
        elif not self._has_work.is_set():
            # The loop may have been closed meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._has_work.set)

    def send_ack(self, ack: pb.Ack, size: int) -> None:
        """The caller holds the lock."""
        self._queue_ids()
        self._queue_ack(ack, size)

    def send(self, request: pb.SubscribeRequest) -> None:
        with self.lock:
            self._queue_ids()
            self._requests.append(request)
            self._room = 0
            self.wake()

    def clear(self) -> None:
        """Drops the commands that the last stream has not taken. The journal keeps the acks."""
        with self.lock:
            self._queue_ids()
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
                while request := self._next_request():
                    await call.write(request)

    def _next_request(self) -> pb.SubscribeRequest | None:
        with self.lock:
            self._queue_ids()
            if self._requests:
                return self._requests.popleft()
            self._has_work.clear()
            return None

    def _queue_ids(self) -> None:
        if self.acked_ids:
            ack = pb.Ack(ids=self.acked_ids)
            self._queue_ack(ack, ack.ByteSize())
            if self._journal:
                self._journal.acked_ids += self.acked_ids
            self.acked_ids.clear()

    def _queue_ack(self, ack: pb.Ack, size: int) -> None:
        if size > self._room or not self._requests:
            self._requests.append(pb.SubscribeRequest())
            self._room = _SHARED_BYTES
            self.wake()
        self._requests[-1].acks.acks.append(ack)
        self._room -= size
