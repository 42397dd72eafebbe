import asyncio
import contextlib
import logging
import os
import random
import sys
import threading
import time
from pathlib import Path

import grpc
import topicwire
from topicwire import Output, Record
from topicwire.v1 import consumer_pb2, topic_pb2, topic_pb2_grpc

ARGS = dict(argument.split("=", 1) for argument in sys.argv[1:])
APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
LOG_FILE = os.open(ARGS["log_file"], APPEND, 0o644) if "log_file" in ARGS else None
IS_OVER = asyncio.Event()


def seconds(name: str, default: float = 0) -> float:
    return int(ARGS[name]) / 1000 if name in ARGS else default


def show(data: bytes | None) -> str:
    return "null" if data is None else f"x{data.hex()}"


def show_value(data: bytes | None) -> str:
    return f"n{len(data)}" if data and len(data) > 1000 else show(data)


SCRATCH = bytearray()


def tell(word: str) -> None:
    """One write keeps the lines of several threads apart."""
    sys.stderr.write(word + "\n")


def order(record: Record) -> str:
    return (dict(record.headers).get("order") or b"-").decode()


def is_listed(name: str, record: Record) -> bool:
    return name in ARGS and order(record) in ARGS[name].split(",")


def is_multiple(name: str, record: Record) -> bool:
    return name in ARGS and order(record).isdigit() and int(order(record)) % int(ARGS[name]) == 0


def always_fails(record: Record) -> bool:
    if "fail_range" in ARGS and order(record).isdigit():
        first, last = map(int, ARGS["fail_range"].split("-"))
        if first <= int(order(record)) <= last:
            return True
    return is_listed("fail_always", record) or is_multiple("fail_every", record)


class Unprintable(BaseException):
    def __repr__(self) -> str:
        raise ValueError("it has no text")

    __str__ = __repr__


class Surrogate(Exception):
    """An ordinary exception's repr would escape the surrogate."""

    def __repr__(self) -> str:
        return "half of a pair: \ud800"

    __str__ = __repr__


def fail_oddly(record: Record) -> list[Output]:
    number = int(order(record))
    match number % 4:
        case 0:
            raise ValueError("é" * 20_000_000)
        case 1:
            raise Surrogate
        case 2:
            raise Unprintable
    return [Output(ARGS.get("output", record.topic), "\ud800")]


def line(record: Record, batch_size: int) -> str:
    headers = ",".join(f"{name}={show(value)}" for name, value in record.headers) or "-"
    fields = [order(record), record.topic, record.partition, record.offset, record.retries]
    fields += [batch_size, show(record.key), show_value(record.value), headers]
    fields.append(record.trace_context.get("traceparent", "-"))
    fields.append(record.value_decoding.schema_id if record.value_decoding else "-")
    return " ".join(map(str, fields)) + "\n"


def finish(records: list[Record]) -> object:
    if "outage_file" in ARGS and os.path.exists(ARGS["outage_file"]):
        if not (len(records) == 1 and is_multiple("ignore_every", records[0])):
            tell("attempt")
            raise ConnectionError("the database is down")
    for record in records:
        if is_listed("hopeless", record):
            raise ExceptionGroup("tasks", [topicwire.Nack("hopeless", dead_letter=True)])
        if is_listed("throw_oddly", record) and record.retries == 0:
            return fail_oddly(record)
        if "name_culprit" in ARGS and always_fails(record):
            raise topicwire.Nack(f"cannot handle {order(record)}", record=record)
        fails_once = is_listed("fail_once", record) and record.retries == 0
        is_unlucky = random.random() * 100 < float(ARGS.get("fail_percent", 0))
        if always_fails(record) or fails_once or is_unlucky:
            raise ValueError(f"cannot handle {order(record)}")
    lines = "".join(line(record, len(records)) for record in records)
    if LOG_FILE is not None:
        os.write(LOG_FILE, lines.encode())
    sys.stdout.write(lines)
    if "return_wrong" in ARGS:
        return {"status": "done"}
    if "output" in ARGS:
        filler = b"x" * int(ARGS["output_bytes"]) if "output_bytes" in ARGS else None
        if "reuse" in ARGS:
            SCRATCH[:] = order(records[0]).encode()
            return Output(ARGS["output"], SCRATCH, headers=[("order", SCRATCH)])
        return [
            Output(
                ARGS["output"],
                it.value if filler is None else filler,
                key=it.key,
                headers=it.headers,
                encode="encode" in ARGS,
            )
            for it in records
        ]
    return [None] * len(records) if "batch_size" in ARGS else None


def begin(records: list[Record]) -> bool:
    """Returns whether the call must hang."""
    if "busy_ms" in ARGS:
        time.sleep(seconds("busy_ms"))
    must_hang = any(is_listed("hang", record) for record in records)
    if must_hang:
        tell("hangs")
    return must_hang


def is_slow(records: list[Record]) -> bool:
    is_early = "work_from" in ARGS and int(order(records[0])) < int(ARGS["work_from"])
    return "work_ms" in ARGS and not is_early


async def handle_batch(records: list[Record]) -> object:
    if begin(records):
        # It gives in at the very end, since `asyncio.run` waits for every task.
        while not IS_OVER.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await IS_OVER.wait()
        raise asyncio.CancelledError
    try:
        if any(is_listed("hold", record) for record in records):
            tell("holds")
            while await asyncio.to_thread(os.path.exists, ARGS["hold_file"]):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        if is_slow(records):
            tell("began")
            await asyncio.sleep(seconds("work_ms"))
    except asyncio.CancelledError:
        tell("was cancelled")
        raise
    return finish(records)


async def handle(record: Record) -> object:
    return await handle_batch([record])


def handle_batch_on_thread(records: list[Record]) -> object:
    if begin(records):
        threading.Event().wait()
    if is_slow(records):
        time.sleep(seconds("work_ms"))
    return finish(records)


def handle_on_thread(record: Record) -> object:
    return handle_batch_on_thread([record])


def subscription() -> topicwire.Subscription:
    options: dict[str, object] = {"topics": ARGS["topic"]}
    if "default_backoff" not in ARGS:
        options["backoff"] = [seconds("backoff_ms", 0.02)]
    if "no_circuit_breaker" in ARGS:
        options["circuit_breaker"] = False
    texts = {"group", "queue", "broadcast", "start", "order", "dead_letter_topic", "retry_topic"}
    texts.add("instance_id")
    options |= {name: ARGS[name] for name in ARGS.keys() & texts}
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
    elif "two_arguments" in ARGS:
        await client.consume(lambda record, context: None, **subscription())
    elif "batch_size" in ARGS:
        size, wait = int(ARGS["batch_size"]), seconds("batch_wait_ms")
        handler = handle_batch_on_thread if "threads" in ARGS else handle_batch
        await client.consume_batches(handler, size=size, wait=wait, **subscription())
    else:
        await client.consume(handle_on_thread if "threads" in ARGS else handle, **subscription())


async def run(client: topicwire.Client) -> None:
    try:
        await main(client)
    finally:
        IS_OVER.set()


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
    asyncio.run(run(client))
except topicwire.TopicwireError as error:
    sys.exit(f"failed with {error.code.value[0]} [{error.reason}] {error}")
except (TypeError, RuntimeError) as error:
    sys.exit(f"failed with {type(error).__name__}: {error}")
