import asyncio
import os

import topicwire


async def handle(record: topicwire.Record) -> None:
    print(record.topic, record.partition, record.offset)


client = topicwire.Client(os.getenv("TOPICWIRE_SERVER", "localhost:50051"))
consumer = client.consume(
    handle,
    pattern="orders.*",
    group="billing",
    concurrency=8,
    max_attempts=5,
    dead_letter_topic="billing-dead",
)
asyncio.run(consumer)
