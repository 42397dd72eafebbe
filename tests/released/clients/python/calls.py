"""Every call and option that the release documents. It is type-checked, and never run."""

import asyncio
import logging

from google.protobuf.duration_pb2 import Duration

import grpc
import topicwire
from topicwire.v1 import consumer_pb2, group_pb2, group_pb2_grpc


async def handle(record: topicwire.Record) -> None:
    place: tuple[str, int, int] = (record.topic, record.partition, record.offset)
    data: tuple[bytes | None, bytes | None] = (record.key, record.value)
    headers: list[tuple[str, bytes | None]] = record.headers
    timestamp_ms: int | None = record.timestamp_ms
    carrier: dict[str, str] = record.trace_context
    logging.getLogger("topicwire").info("%s", (place, data, headers, timestamp_ms, carrier))
    for decoding in (record.key_decoding, record.value_decoding):
        if decoding and decoding.HasField("problem"):
            raise topicwire.Nack(decoding.problem.message, dead_letter=True)
    if record.retries < 3:
        raise topicwire.Nack("not yet", delay=1.5)


def handle_on_a_thread(record: topicwire.Record) -> None:
    print(record.json()["total"])


async def price(order: topicwire.Record) -> topicwire.Output:
    return topicwire.Output("invoices", str(order.json()), key=order.key)


async def store(records: list[topicwire.Record]) -> None:
    print(len(records))


def copy(records: list[topicwire.Record]) -> list[topicwire.Output]:
    return [topicwire.Output("copies", record.value, headers=record.headers) for record in records]


async def consume(client: topicwire.Client) -> None:
    await client.consume(
        handle,
        pattern="orders.*",
        group="billing",
        start="earliest",
        concurrency=8,
        one_per_key=True,
        max_attempts=5,
        dead_letter_topic="billing-dead",
        backoff=[0.5, 60],
        retry_topic="billing-retry",
        filter=consumer_pb2.RecordFilter(key_prefixes=["tenant-7/"]),
        decode=True,
        stop_at_end=True,
        max_processing_time=600,
        open=consumer_pb2.Open(
            window=consumer_pb2.Window(max_records=5000), drain_timeout=Duration(seconds=30)
        ),
    )
    await client.consume(handle_on_a_thread, topics=["videos", "images"], queue="jobs")
    await client.consume(price, topics="orders", group="pricing", transactional=True)
    await client.consume_batches(store, size=500, wait=0.2, topics="orders", group="archive")
    settings = topicwire.Subscription(topics="settings", broadcast="cache", start="latest")
    task = asyncio.create_task(client.consume_batches(copy, **settings))
    task.cancel()


async def call(client: topicwire.Client) -> None:
    output = topicwire.Output(
        "orders", None, key=b"k", headers=[("source", "web")], partition=0, timestamp_ms=1
    )
    try:
        for result in await client.produce(output, topicwire.Output("orders", "v")):
            print(result.partition, result.offset)
    except topicwire.TopicwireError as error:
        code: grpc.StatusCode = error.code
        print(code, error.reason.lower(), error.message, error.is_retriable)
    groups = group_pb2_grpc.GroupServiceStub(client.channel)
    await groups.ListGroups(group_pb2.ListGroupsRequest(), metadata=await client.metadata())
    await client.close()


async def main() -> None:
    await handle(topicwire.Record("v", key="k"))
    await handle(
        topicwire.Record(
            b"v", headers=[("a", None)], topic="t", partition=1, offset=2, timestamp_ms=3, retries=4
        )
    )
    await consume(topicwire.Client())
    await call(topicwire.Client("localhost:50051", token="secret"))
    tls = grpc.ssl_channel_credentials()
    async with topicwire.Client("host:443", tls=tls, token=input, connect_timeout=5) as client:
        await call(client)
