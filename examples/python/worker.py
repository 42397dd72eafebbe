"""A pool of workers on one topicwire session. Put your own code in `work`."""

import asyncio
import math
import os
import random
import signal
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc

from topicwire.v1 import common_pb2, consumer_pb2_grpc
from topicwire.v1 import consumer_pb2 as pb

WORKERS = 8
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.ABORTED)
OPEN = pb.Open(
    topics=common_pb2.TopicFilter(pattern=os.getenv("PATTERN", "orders.*")),
    group=pb.GroupMembership(id=os.getenv("GROUP", "workers")),
    one_per_key=True,
    window=pb.Window(max_records=4 * WORKERS),
)


async def work(topic: str, partition: int, record: pb.ConsumedRecord) -> None:
    if record.value_bytes == b"flaky" and record.retries == 0:
        raise ValueError("not yet")
    print(topic, partition, record.offset)


@dataclass
class Lease:
    """Until when a partition is ours."""

    until: float = math.inf


async def session(channel: grpc.aio.Channel, stop: asyncio.Event) -> None:
    commands = asyncio.Queue[pb.SubscribeRequest]()
    pool = asyncio.Semaphore(WORKERS)
    leases: dict[tuple[str, int], Lease] = {}

    async def requests() -> AsyncIterator[pb.SubscribeRequest]:
        yield pb.SubscribeRequest(open=OPEN)
        while True:
            yield await commands.get()

    async def close_on_stop() -> None:
        await stop.wait()
        commands.put_nowait(pb.SubscribeRequest(close=pb.Close()))

    async def handle(batch: pb.Batch, record: pb.ConsumedRecord, lease: Lease) -> None:
        async with pool:
            if time.monotonic() > lease.until:
                return
            try:
                await work(batch.topic, batch.partition, record)
                answer = pb.SubscribeRequest(ack=pb.Ack(ids=[record.id]))
            except Exception as error:
                answer = pb.SubscribeRequest(nack=pb.Nack(ids=[record.id], reason=repr(error)))
            commands.put_nowait(answer)

    tasks = {asyncio.create_task(close_on_stop())}
    try:
        async for event in consumer_pb2_grpc.ConsumerServiceStub(channel).Subscribe(requests()):
            for it in event.assigned.partitions:
                leases[it.topic, it.partition] = Lease()
            for record in event.batch.records:
                lease = leases[event.batch.topic, event.batch.partition]
                tasks.add(task := asyncio.create_task(handle(event.batch, record, lease)))
                task.add_done_callback(tasks.discard)
            grace = event.revoking.grace.ToTimedelta().total_seconds()
            for leaving in event.revoking.partitions:
                leases[leaving.topic, leaving.partition].until = time.monotonic() + grace
            for gone in event.revoked.partitions:
                leases.pop((gone.topic, gone.partition)).until = -math.inf
            if event.HasField("notice"):
                print(event.notice.problem.message, file=sys.stderr)
    finally:
        for task in tasks:
            task.cancel()


async def main() -> None:
    stop, pause = asyncio.Event(), 0.1
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = os.getenv("TOPICWIRE_SERVER", "127.0.0.1:50051")
    async with grpc.aio.insecure_channel(server, [("grpc.keepalive_time_ms", 20_000)]) as channel:
        while not stop.is_set():
            began = time.monotonic()
            try:
                await session(channel, stop)
            except grpc.aio.AioRpcError as error:
                if error.code() not in PASSING:
                    raise
                print(f"opening again: {error.details()}", file=sys.stderr)
                pause = 0.2 if time.monotonic() - began > 30 else min(pause * 2, 5)
                await asyncio.sleep(random.uniform(pause / 2, pause))


if __name__ == "__main__":
    asyncio.run(main())
