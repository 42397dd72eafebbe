"""Reads COUNT records in a group, and prints the seconds from the first to the last.

A handler of single records reads each value, and then the process's CPU seconds follow.
With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS, the library consumes batches.
"""

import asyncio
import os
import sys
import time

import confluent_kafka

import topicwire

mode, address, topic, group = sys.argv[1:5]
count = int(sys.argv[5])
work = float(os.getenv("BATCH_WORK_MS", "0")) / 1000
seen = 0
began = cpu_began = 0.0


def mark() -> None:
    global began, cpu_began
    if began:
        print(time.monotonic() - began, time.process_time() - cpu_began, sep="\n", flush=True)
        os._exit(0)
    began, cpu_began = time.monotonic(), time.process_time()


async def handle(record: topicwire.Record) -> None:
    global seen
    seen += 1
    assert record.value
    if seen == 1 or seen == count:
        mark()


async def handle_batch(records: list[topicwire.Record]) -> None:
    global seen, began
    began = began or time.monotonic()
    if work:
        await asyncio.sleep(work)
    seen += len(records)
    if seen >= count:
        print(time.monotonic() - began, flush=True)
        os._exit(0)


async def native() -> None:
    global seen
    settings = {"bootstrap.servers": address, "group.id": group, "auto.offset.reset": "earliest"}
    consumer = confluent_kafka.Consumer(settings | {"fetch.queue.backoff.ms": 10})
    consumer.subscribe([topic])
    while True:
        for record in consumer.consume(1000, 0.1):
            seen += 1
            assert record.value()
            if seen == 1 or seen == count:
                mark()


async def library() -> None:
    client = topicwire.Client(address)
    options = topicwire.Subscription(topics=topic, group=group)
    if os.environ.keys() & {"BATCH_ORDER", "BATCH_HANDLERS", "BATCH_WORK_MS"}:
        options["order"] = os.getenv("BATCH_ORDER", "partition")
        options["concurrency"] = int(os.getenv("BATCH_HANDLERS", "1"))
        await client.consume_batches(handle_batch, **options)
    else:
        await client.consume(handle, **options)


asyncio.run({"library": library, "native": native}[mode]())
