import asyncio
import contextlib
import logging
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import grpc
import topicwire
from topicwire import Assignment, Partition, Record
from topicwire.otel import Telemetry

ARGS = dict(argument.split("=", 1) for argument in sys.argv[1:])
FILES = Path(ARGS["files"])
SPANS, METRICS = InMemorySpanExporter(), InMemoryMetricReader()


def show(partitions: list[Partition]) -> str:
    return ",".join(str(it.partition) for it in partitions)


async def pass_gate(name: str) -> None:
    while (FILES / f"hold_{name}").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    if (FILES / f"fail_{name}").exists():
        raise OSError("the database is down")


async def handle(record: Record) -> None:
    span = trace.get_current_span().get_span_context()
    print(
        "began", record.partition, record.offset, f"{span.trace_id:032x}" if span.is_valid else "-"
    )
    await pass_gate("handler")
    print("handled", record.partition, record.offset)


async def on_assigned(partitions: list[Assignment]) -> dict[tuple[str, int], int]:
    print("assigned", ",".join(sorted(f"{it.partition}@{it.offset}" for it in partitions)))
    await pass_gate("assigned")
    stored = {it: FILES / f"offset_{it.partition}" for it in partitions}
    return {it: int(file.read_text()) for it, file in stored.items() if file.exists()}


async def on_revoked(partitions: list[Partition], lost: bool) -> None:
    print("lost" if lost else "revoked", show(partitions))
    await pass_gate("revoked")


async def catch_up(consumer: topicwire.Consumer) -> None:
    try:
        await consumer.caught_up()
        print("caught up")
    except topicwire.TopicwireError as error:
        print("not caught up:", error)


async def watch(client: topicwire.Client, pattern: str) -> None:
    async for event in client.watch_topics(pattern=pattern):
        print("topic", event.kind, event.topic.name, event.topic.partition_count)


def telemetry() -> str:
    spans = [
        f"{it.name} {it.kind.name} {it.links[0].context.span_id:016x} {it.status.is_ok}".lower()
        for it in SPANS.get_finished_spans()
    ]
    (metric,) = METRICS.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    count = sum(point.count for point in metric.data.data_points)
    return f"{metric.name} {metric.unit} {count}; {spans[0]}; {spans[-1]}"


async def obey(client: topicwire.Client, consumer: topicwire.Consumer, words: list[str]) -> object:
    match words:
        case ["status"]:
            flags = f"ready={consumer.is_ready} running={consumer.is_running}".lower()
            lists = f"partitions={show(consumer.partitions)} topics={','.join(consumer.topics)}"
            return f"{flags} {lists} error={consumer.last_error or '-'}"
        case ["catch_up"]:
            TASKS.append(asyncio.create_task(catch_up(consumer)))
        case ["pause"]:
            consumer.pause()
        case ["resume"]:
            consumer.resume()
        case ["stop"]:
            await consumer.stop()
        case ["close"]:
            await client.close()
        case ["produce", topic]:
            return (await client.produce(topicwire.Output(topic, "v", partition=0)))[0].offset
        case ["create", topic]:
            configs = {"retention.ms": "86400001"}
            return (await client.create_topic(topic, partitions=3, configs=configs)).partition_count
        case ["lag", group]:
            return (await client.get_lag(group)).total_lag
        case ["groups", pattern]:
            return ",".join(it.group_id for it in await client.list_groups(pattern=pattern))
        case ["delete", group]:
            return (await client.delete_groups(group)).results[0].outcome
        case ["watch", pattern]:
            TASKS.append(asyncio.create_task(watch(client, pattern)))
        case ["telemetry"]:
            return telemetry()
    return "ok"


def tls() -> grpc.ChannelCredentials:
    names = "ca.pem", "client.key", "client.pem"
    return grpc.ssl_channel_credentials(*((FILES / name).read_bytes() for name in names))


async def main() -> None:
    tracers = TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(SPANS))
    client = topicwire.Client(
        ARGS["address"],
        tls=tls if "tls" in ARGS else None,
        connect_timeout=1 if "impatient" in ARGS else None,
        telemetry=Telemetry(tracers, MeterProvider([METRICS])) if "otel" in ARGS else None,
    )
    options = {name: ARGS[name] for name in ARGS.keys() & {"pattern", "group", "start"}}
    options["on_topics"] = lambda topics: print("topics", ",".join(topics))
    options["on_notice"] = lambda notice: print("notice", notice.reason)
    if "callbacks" in ARGS:
        options |= {"on_assigned": on_assigned, "on_revoked": on_revoked}
    with contextlib.suppress(Exception):
        async with client.start(handle, **options) as consumer:
            while line := await asyncio.to_thread(sys.stdin.readline):
                try:
                    print("=", await obey(client, consumer, line.split()))
                except (topicwire.TopicwireError, OSError) as error:
                    print("= failed:", error)


TASKS: list[asyncio.Task[None]] = []
logging.basicConfig(level=logging.INFO)
asyncio.run(main())
