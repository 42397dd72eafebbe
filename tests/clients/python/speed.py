"""Reads COUNT records in a group, and prints the seconds from the first to the last.

With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS, the library consumes batches.
"""

import asyncio
import os
import sys
import time

import confluent_kafka

import grpc
import topicwire
from topicwire.v1 import consumer_pb2 as pb
from topicwire.v1 import consumer_pb2_grpc

mode, address, topic, group = sys.argv[1:5]
count = int(sys.argv[5])
work = float(os.getenv("BATCH_WORK_MS", "0")) / 1000
seen = 0
began = 0.0


async def handle(_: object) -> None:
    global seen, began
    seen += 1
    if seen == 1:
        began = time.monotonic()
    elif seen == count:
        print(time.monotonic() - began, flush=True)
        os._exit(0)


async def handle_batch(records: list[topicwire.Record]) -> None:
    global seen, began
    began = began or time.monotonic()
    if work:
        await asyncio.sleep(work)
    seen += len(records)
    if seen >= count:
        print(time.monotonic() - began, flush=True)
        os._exit(0)


async def stubs() -> None:
    async with grpc.aio.insecure_channel(address) as channel:
        call = consumer_pb2_grpc.ConsumerServiceStub(channel).Subscribe()
        await call.write(
            pb.SubscribeRequest(open={"topics": {"names": [topic]}, "group": {"id": group}})
        )
        async for event in call:
            if records := event.batch.records:
                for record in records:
                    await handle(record)
                await call.write(pb.SubscribeRequest(ack=pb.Ack(through=records[-1].id)))


async def native() -> None:
    settings = {"bootstrap.servers": address, "group.id": group, "auto.offset.reset": "earliest"}
    consumer = confluent_kafka.Consumer(settings | {"fetch.queue.backoff.ms": 10})
    consumer.subscribe([topic])
    while True:
        for record in consumer.consume(1000, 0.1):
            await handle(record)


async def library() -> None:
    client = topicwire.Client(address)
    options = topicwire.Subscription(topics=topic, group=group)
    if os.environ.keys() & {"BATCH_ORDER", "BATCH_HANDLERS", "BATCH_WORK_MS"}:
        options["order"] = os.getenv("BATCH_ORDER", "partition")
        options["concurrency"] = int(os.getenv("BATCH_HANDLERS", "1"))
        await client.consume_batches(handle_batch, **options)
    else:
        await client.consume(handle, **options)


asyncio.run({"library": library, "stubs": stubs, "native": native}[mode]())
