import asyncio
import contextlib
import inspect
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar, Unpack

import grpc
from topicwire._errors import TopicwireError, convert
from topicwire._failures import Failures
from topicwire._log import log
from topicwire._member import Member
from topicwire._pool import Work
from topicwire._records import Output, Record, add_requests
from topicwire._session import Session
from topicwire._stopping import run_until_stopped
from topicwire._subscription import Subscription, build_open
from topicwire._threads import Threads
from topicwire._watchdog import Watchdog
from topicwire.v1 import (
    access_pb2,
    access_pb2_grpc,
    consumer_pb2,
    consumer_pb2_grpc,
    producer_pb2,
    producer_pb2_grpc,
)

_T = TypeVar("_T")
Outputs = Output | Iterable[Output | None] | None
Handler = Callable[[_T], Outputs | Awaitable[Outputs]]

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_PROBE_TIMEOUT = 1.0
_LOCAL = re.compile(r"unix(-abstract)?:.*|(dns:///)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The session's `window.max_message_bytes` is the limit.
    ("grpc.max_receive_message_length", -1),
    # The server has the limit, and an ack is checked against it before it is sent.
    ("grpc.max_send_message_length", -1),
    # Otherwise a new channel would inherit an old one's backoff, of up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
]


class Client:
    """Reaches one topicwire server, or a load balancer in front of several."""

    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        tls: grpc.ChannelCredentials | None = None,
        token: str | Callable[[], str] | None = None,
        allow_plaintext_token: bool = False,
        connect_timeout: float = 30,
    ) -> None:
        """A `token` that is a function is called for each call, and each time a session opens.

        Without `tls` a token goes only to this machine, unless `allow_plaintext_token` is set, as
        where a mesh provides TLS.

        A consumer that has never reached the server gives up after `connect_timeout` seconds.
        """
        self._address = address
        self._tls = tls
        self._token = token
        self._allow_plaintext_token = allow_plaintext_token
        self._connect_timeout = connect_timeout
        self._channel: grpc.aio.Channel | None = None

    async def consume(self, handler: Handler[Record], **options: Unpack[Subscription]) -> None:
        """Calls `handler` for each record, until SIGTERM or until its task is cancelled.

        Returning acks the record, together with any Outputs that are returned. An exception nacks
        it. A plain function runs on threads. Raises TopicwireError where no retry can help, and if
        a stop could not commit; TypeError if the handler returns anything else; and RuntimeError
        if calls that hang have taken every thread.
        """
        await self._consume(handler, options, None, 0)

    async def consume_batches(
        self,
        handler: Handler[list[Record]],
        *,
        size: int = 100,
        wait: float = 1,
        **options: Unpack[Subscription],
    ) -> None:
        """Like `consume`, with up to `size` records, which wait at most `wait` seconds."""
        await self._consume(handler, options, size, wait)

    async def produce(self, *outputs: Output) -> list[producer_pb2.ProduceResponse.Result]:
        """Returns when all are stored. After an error, some of them may be."""
        stub = producer_pb2_grpc.ProducerServiceStub(self.channel)
        results: list[producer_pb2.ProduceResponse.Result] = []
        ack = consumer_pb2.Ack()
        add_requests(outputs, ack.produce.add)
        for request in ack.produce:
            try:
                results += (await stub.Produce(request, metadata=await self.metadata())).results
            except grpc.aio.AioRpcError as error:
                raise convert(error, self._address) from None
            for problem in (result.problem for result in results if result.HasField("problem")):
                raise TopicwireError(grpc.StatusCode.UNKNOWN, problem.reason, problem.message)
        return results

    @property
    def channel(self) -> grpc.aio.Channel:
        """For the stubs in `topicwire.v1`. Give each call `metadata=await client.metadata()`."""
        self._channel = self._channel or self._connect()
        return self._channel

    async def metadata(self) -> tuple[tuple[str, str], ...]:
        token = await asyncio.to_thread(self._token) if callable(self._token) else self._token
        return (("authorization", f"Bearer {token.strip()}"),) if token else ()

    async def close(self) -> None:
        """Closes `channel`. Consumers have their own."""
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connect(self) -> grpc.aio.Channel:
        if self._tls:
            return grpc.aio.secure_channel(self._address, self._tls, _CHANNEL_OPTIONS)
        if self._token and not (self._allow_plaintext_token or _LOCAL.fullmatch(self._address)):
            fault = "the token would travel without TLS; set tls, or else allow_plaintext_token"
            raise TopicwireError(grpc.StatusCode.INVALID_ARGUMENT, "", f"{self._address}: {fault}")
        return grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)

    async def _consume(
        self, handler: Handler[Any], options: Subscription, size: int | None, wait: float
    ) -> None:
        _check_arity(handler)
        open_ = build_open(options, size)
        work = Work(
            handler=handler,
            threads=None if inspect.iscoroutinefunction(handler) else Threads(),
            concurrency=options.get("concurrency", 1),
            is_ordered=open_.order == consumer_pb2.ORDER_PARTITION,
            batch_size=size,
            batch_wait=wait,
            failures=Failures(open_, is_batched=size is not None),
            watchdog=Watchdog(options.get("max_processing_time", 3600)),
        )
        try:
            await run_until_stopped(lambda stop: self._keep_open(open_, work, stop))
        finally:
            if work.threads:
                work.threads.close()

    async def _keep_open(self, open_: consumer_pb2.Open, work: Work, stop: asyncio.Event) -> None:
        give_up_at = time.monotonic() + self._connect_timeout
        has_opened = False
        delay = _FIRST_DELAY
        member = Member(open_, work, stop)
        # What broke a stream after Close, until a later session has committed in its place.
        unfinished: TopicwireError | None = None
        try:
            while not member.is_stopping():
                session, began = Session(open_, member, self._probe), time.monotonic()
                try:
                    await self._run(session)
                    unfinished = None if session.is_open else unfinished
                    break
                except TopicwireError as error:
                    if member.fault:
                        raise member.fault from error
                    can_take_over = bool(member.lease.duration) and not error.reason
                    if session.has_sent_close:
                        # Any other end means that the last commit may not have been stored.
                        unfinished = None if error.reason == "SHUTTING_DOWN" else error
                        if not can_take_over:
                            break
                    has_opened |= session.is_open
                    if not self._may_retry(error, has_opened, give_up_at):
                        raise
                    if session.has_moved:
                        log.info("moving to another instance")
                        delay = _FIRST_DELAY
                        continue
                    if session.is_open:
                        log.warning("the session has ended: %s", error)
                    elif error.reason or member.lease.settled.is_set():
                        log.warning("no session has opened: %s", error)
                if session.is_open and not can_take_over:
                    await member.stop()
                    if member.fault:
                        raise member.fault
                    member = Member(open_, work, stop)
                is_old = time.monotonic() - began > _LONGEST_DELAY
                is_fresh = (session.is_open and is_old) or not member.lease.settled.is_set()
                delay = _FIRST_DELAY if is_fresh else min(2 * delay, _LONGEST_DELAY)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(member.stopping(), delay * random.uniform(0.5, 1))
        finally:
            await member.stop()
        if failure := member.fault or unfinished:
            raise failure

    def _may_retry(self, error: TopicwireError, has_opened: bool, give_up_at: float) -> bool:
        is_renewable = has_opened and callable(self._token)
        needs_token = is_renewable and error.code is grpc.StatusCode.UNAUTHENTICATED
        is_unreachable = not (has_opened or error.reason or time.monotonic() < give_up_at)
        return (error.is_retriable or needs_token) and not is_unreachable

    async def _probe(self) -> bool:
        # The token function may raise anything.
        with contextlib.suppress(Exception):
            metadata = await self.metadata()
            async with self._connect() as channel:
                stub = access_pb2_grpc.AccessServiceStub(channel)
                request = access_pb2.GetCallerRequest()
                await stub.GetCaller(request, metadata=metadata, timeout=_PROBE_TIMEOUT)
                return True
        return False

    async def _run(self, session: Session) -> None:
        try:
            metadata = await self.metadata()
        except Exception as error:
            message = f"the token function has failed: {error!r}"
            raise TopicwireError(grpc.StatusCode.UNAUTHENTICATED, "", message) from error
        async with self._connect() as channel:
            stub = consumer_pb2_grpc.ConsumerServiceStub(channel)
            try:
                await session.run(stub.Subscribe(metadata=metadata), self._address)
            except grpc.aio.AioRpcError as error:
                raise convert(error, self._address) from None


def _check_arity(handler: Handler[Any]) -> None:
    """Otherwise every record would fail for a mistake that shows before the first."""
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(handler, follow_wrapped=False).bind(None)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        raise TypeError(f"a handler is called with one argument: {error}") from None
