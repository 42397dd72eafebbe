"""Handles COUNT records, and prints the seconds from the first to the last, then its CPU seconds.

tests/clients/README.md has the modes.
"""

import asyncio
import os
import sys
import time

import confluent_kafka

import topicwire
from topicwire.v1 import consumer_pb2

mode, address, topic, group = sys.argv[1:5]
count = int(sys.argv[5])
work = float(os.getenv("BATCH_WORK_MS", "0")) / 1000
seen = 0
began = cpu_began = 0.0


def mark() -> None:
    global began, cpu_began
    if began:
        print(time.monotonic() - began, time.process_time() - cpu_began, sep="\n", flush=True)
        if mode != "copy":
            os._exit(0)
    began, cpu_began = time.monotonic(), time.process_time()


def read(record: topicwire.Record) -> None:
    global seen
    seen += 1
    assert record.value
    if seen == 1 or seen == count:
        mark()


async def handle(record: topicwire.Record) -> None:
    # A call of `read` would be a fifth of what is measured, and the baseline makes none.
    global seen
    seen += 1
    assert record.value
    if seen == 1 or seen == count:
        mark()


async def copy(record: topicwire.Record) -> topicwire.Output:
    read(record)
    return topicwire.Output(group, record.value, key=record.key)


async def fail_some(record: topicwire.Record) -> None:
    if record.offset % 100 == 99 and not record.retries:
        raise topicwire.Nack("once", delay=0.01)
    read(record)


def add(records: int) -> None:
    global seen
    seen += records
    if seen >= count:
        mark()


async def handle_batch(records: list[topicwire.Record]) -> None:
    if not began:
        mark()
    if work:
        await asyncio.sleep(work)
    add(len(records))


async def produce(client: topicwire.Client) -> None:
    while True:
        outputs = (topicwire.Output(topic, b"x" * 500, key=b"%d" % key) for key in range(1000))
        add(len(await client.produce(*outputs)))


def native() -> None:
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
    match mode:
        case "batches":
            options["order"] = os.environ["BATCH_ORDER"]
            options["concurrency"] = int(os.environ["BATCH_HANDLERS"])
            await client.consume_batches(handle_batch, **options)
        case "blocking":
            await client.consume(read, **options)
        case "copy":
            await client.consume(copy, transactional=True, **options)
        case "retry":
            await client.consume(fail_some, order="none", **options)
        case "queue":
            await client.consume(handle, topics=topic, queue=group, concurrency=64)
        case "filter":
            wanted = consumer_pb2.RecordFilter(key_prefixes=["customer-"])
            await client.consume(handle, filter=wanted, **options)
        case "produce":
            await client.produce(topicwire.Output(topic, None))
            mark()
            await asyncio.gather(*(produce(client) for _ in range(8)))
        case _:
            await client.consume(handle, decode=mode == "decode", **options)


if mode == "native":
    native()
asyncio.run(library())
