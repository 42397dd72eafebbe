"""Opens one session after another, until the consumer stops."""

import asyncio
import contextlib
import random
import time

import grpc
from topicwire._connection import Connector
from topicwire._errors import TopicwireError, convert
from topicwire._log import log
from topicwire._member import Member
from topicwire._pool import Work
from topicwire._session import Session
from topicwire._status import Status
from topicwire.v1 import consumer_pb2 as pb
from topicwire.v1 import consumer_pb2_grpc

FIRST_DELAY = 0.1
LONGEST_DELAY = 5.0


async def keep_open(
    connector: Connector, open_: pb.Open, work: Work, status: Status, give_up_at: float
) -> None:
    """It fails at `give_up_at` if it has never reached the server."""
    has_opened = False
    delay = FIRST_DELAY
    status.member = member = Member(open_, work, status.stop)
    # What broke a stream after Close, until a later session has committed in its place.
    unfinished: TopicwireError | None = None
    try:
        while not member.is_stopping():
            session, began = Session(open_, member, status, connector.probe), time.monotonic()
            try:
                await _run(connector, session)
                unfinished = None if session.is_open else unfinished
                break
            except TopicwireError as error:
                status.last_error = error
                if member.fault:
                    raise member.fault from error
                can_take_over = bool(member.lease.duration) and not error.reason
                if session.has_sent_close:
                    # Any other end means that the last commit may not have been stored.
                    unfinished = None if error.reason == "SHUTTING_DOWN" else error
                    if not can_take_over:
                        break
                has_opened |= session.is_open
                is_unreachable = not (has_opened or error.reason or time.monotonic() < give_up_at)
                if is_unreachable or not connector.may_retry(error, has_opened):
                    raise
                if session.has_moved:
                    log.info("moving to another instance")
                    delay = FIRST_DELAY
                    continue
                if session.is_open:
                    log.warning("the session has ended: %s", error)
                elif error.reason or member.lease.settled.is_set():
                    log.warning("no session has opened: %s", error)
            if session.is_open and not can_take_over:
                await member.stop()
                if member.fault:
                    raise member.fault
                status.member = member = Member(open_, work, status.stop)
            if member.lease.settled.is_set():
                status.lose_partitions()
            is_old = time.monotonic() - began > LONGEST_DELAY
            is_fresh = (session.is_open and is_old) or not member.lease.settled.is_set()
            delay = FIRST_DELAY if is_fresh else min(2 * delay, LONGEST_DELAY)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(member.stopping(), delay * random.uniform(0.5, 1))
    finally:
        await member.stop()
        status.lose_partitions()
    if failure := member.fault or unfinished:
        raise failure


async def _run(connector: Connector, session: Session) -> None:
    metadata = await connector.metadata()
    async with connector.connect() as channel:
        stub = consumer_pb2_grpc.ConsumerServiceStub(channel)
        try:
            await session.run(stub.Subscribe(metadata=metadata), connector.address)
        except grpc.aio.AioRpcError as error:
            raise convert(error, connector.address) from None
