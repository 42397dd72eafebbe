"""A program that has more to do than to consume."""

import asyncio
import contextvars
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import grpc  # noqa: F401  A program with TLS imports it first.
import topicwire

ADDRESS, TOPIC, MODE = sys.argv[1:]
CLIENT = topicwire.Client(ADDRESS)
TENANT = contextvars.ContextVar("tenant", default="nobody")


def set_tenant(record: topicwire.Record) -> None:
    print(TENANT.get())
    TENANT.set(f"tenant {record.offset}")


async def set_tenant_in_coroutine(record: topicwire.Record) -> None:
    set_tenant(record)


async def fork(record: topicwire.Record) -> None:
    with ProcessPoolExecutor(2) as pool:
        print(await asyncio.get_running_loop().run_in_executor(pool, abs, -record.offset))
    child = multiprocessing.Process(target=time.sleep, args=[600])
    child.start()
    child.terminate()
    await asyncio.to_thread(child.join)


async def stop_from_a_thread() -> None:
    def stop(record: topicwire.Record) -> None:
        print("stops at", record.offset)
        consumer.stop()

    consumer = CLIENT.start(stop, topics=TOPIC, start="earliest")
    await consumer.wait()


async def beside_other_work() -> None:
    task = asyncio.create_task(CLIENT.consume(print, topics=TOPIC, group=TOPIC))
    task.add_done_callback(lambda _: print("stopped"))
    await asyncio.Event().wait()


async def with_a_slow_end() -> None:
    await CLIENT.consume(print, topics=TOPIC, group=TOPIC)
    # It outlasts the time after which the signal would be raised again.
    await asyncio.sleep(4)
    print("cleaned up")


if MODE == "background":
    asyncio.run(beside_other_work())
elif MODE == "owner":
    asyncio.run(with_a_slow_end())
else:
    # One client serves several event loops.
    for handler in set_tenant, set_tenant_in_coroutine, fork:
        asyncio.run(CLIENT.consume(handler, topics=TOPIC, stop_at_end=True))
        asyncio.run(CLIENT.list_groups(pattern=TOPIC))
    asyncio.run(stop_from_a_thread())
