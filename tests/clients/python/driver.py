import asyncio
import logging
import sys
import time
from pathlib import Path

import grpc
import topicwire
from topicwire import Output, Record
from topicwire.v1 import consumer_pb2, topic_pb2, topic_pb2_grpc

ARGS = dict(argument.split("=", 1) for argument in sys.argv[1:])


def seconds(name: str, default: float = 0) -> float:
    return int(ARGS[name]) / 1000 if name in ARGS else default


def show(data: bytes | None) -> str:
    return "null" if data is None else f"x{data.hex()}"


def order(record: Record) -> str:
    return (dict(record.headers).get("order") or b"-").decode()


def finish(records: list[Record]) -> list[Output] | None:
    for record in records:
        listed = {name for name, value in ARGS.items() if order(record) in value.split(",")}
        if "hopeless" in listed:
            raise topicwire.Nack("hopeless", dead_letter=True)
        if "fail_always" in listed or ("fail_once" in listed and record.retries == 0):
            raise ValueError(f"cannot handle {order(record)}")
    for it in records:
        headers = ",".join(f"{name}={show(value)}" for name, value in it.headers) or "-"
        schema = it.value_decoding.schema_id if it.value_decoding else "-"
        fields = [order(it), it.topic, it.partition, it.offset, it.retries, len(records)]
        fields += [
            show(it.key),
            show(it.value),
            headers,
            it.trace_context.get("traceparent", "-"),
            schema,
        ]
        sys.stdout.write(" ".join(map(str, fields)) + "\n")
    if "output" in ARGS:
        return [Output(ARGS["output"], it.value, key=it.key, headers=it.headers) for it in records]
    return None


async def handle_batch(records: list[Record]) -> list[Output] | None:
    if "work_ms" in ARGS:
        print("began", file=sys.stderr)
        try:
            await asyncio.sleep(seconds("work_ms"))
        except asyncio.CancelledError:
            print("was cancelled", file=sys.stderr)
            raise
    return finish(records)


async def handle(record: Record) -> list[Output] | None:
    return await handle_batch([record])


def handle_on_thread(record: Record) -> list[Output] | None:
    time.sleep(seconds("work_ms"))
    return finish([record])


def subscription() -> topicwire.Subscription:
    options: dict[str, object] = {"topics": ARGS["topic"], "backoff": [seconds("backoff_ms", 0.02)]}
    options |= {
        name: ARGS[name]
        for name in ARGS.keys() & {"group", "queue", "broadcast", "start", "dead_letter_topic"}
    }
    options |= {name: int(ARGS[name]) for name in ARGS.keys() & {"concurrency", "max_attempts"}}
    options |= dict.fromkeys(
        ARGS.keys() & {"one_per_key", "transactional", "decode", "stop_at_end"}, True
    )
    options["max_processing_time"] = seconds("max_processing_ms", 3600)
    if "key_prefix" in ARGS:
        options["filter"] = consumer_pb2.RecordFilter(key_prefixes=[ARGS["key_prefix"]])
    options["open"] = extra = consumer_pb2.Open()
    extra.window.ack_timeout.FromMilliseconds(int(ARGS.get("ack_timeout_ms", 300_000)))
    extra.drain_timeout.FromMilliseconds(int(ARGS.get("drain_timeout_ms", 20_000)))
    return options


async def main(client: topicwire.Client) -> None:
    topic = ARGS["topic"]
    if "by_hand" in ARGS:
        await handle(Record("v", key="", headers=[("order", "7"), ("traceparent", "t")]))
    elif "produce" in ARGS:
        async with client:
            first = Output(topic, "", headers=[("a", None), ("a", "")])
            print(*(it.offset for it in await client.produce(first, Output(topic, None, key="é"))))
            request = topic_pb2.ListTopicsRequest(topics={"names": [topic]})
            stub = topic_pb2_grpc.TopicServiceStub(client.channel)
            print((await stub.ListTopics(request, metadata=await client.metadata())).topics[0].name)
    elif "batch_size" in ARGS:
        size, wait = int(ARGS["batch_size"]), seconds("batch_wait_ms")
        await client.consume_batches(handle_batch, size=size, wait=wait, **subscription())
    else:
        await client.consume(handle_on_thread if "threads" in ARGS else handle, **subscription())


logging.basicConfig(level=logging.INFO)
pems = [Path(ARGS[name]).read_bytes() for name in ("ca", "key", "cert") if name in ARGS]
tls = grpc.ssl_channel_credentials(*pems) if pems else None
token = Path(ARGS["token_file"]).read_text if "token_file" in ARGS else None
client = topicwire.Client(
    ARGS["address"],
    tls=tls,
    token=token,
    allow_plaintext_token="allow_plaintext_token" in ARGS,
    connect_timeout=seconds("connect_timeout_ms", 30),
)
try:
    asyncio.run(main(client))
except topicwire.TopicwireError as error:
    sys.exit(f"failed with {error.code.value[0]} [{error.reason}] {error}")
