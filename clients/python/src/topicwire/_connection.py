"""Connects to the server, and makes the calls that are not sessions."""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import grpc
from topicwire._errors import TopicwireError, convert
from topicwire.v1 import access_pb2, access_pb2_grpc

# grpcio's fork handlers abort a child, such as a ProcessPoolExecutor's, that is forked while a
# stream is open. It reads this variable when it makes its first channel.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_Response = TypeVar("_Response")

_DEFAULT_CONNECT_TIMEOUT = 30
_PROBE_TIMEOUT = 1.0
# The server answers every call sooner. It ends one whose server vanished just as it began.
_CALL_TIMEOUT = 180
_LOCAL = re.compile(r"unix(-abstract)?:.*|(dns:///)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # gRPC's core waits this long for any ping, a keepalive too. The default is a minute.
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The session's `window.max_message_bytes` is the limit.
    ("grpc.max_receive_message_length", -1),
    # The server has the limit, and an ack is checked against it before it is sent.
    ("grpc.max_send_message_length", -1),
    # By default the delay between attempts grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Otherwise channels would share one connection, and a session could not leave its instance.
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(eq=False)
class Connector:
    address: str
    tls: grpc.ChannelCredentials | Callable[[], grpc.ChannelCredentials] | None
    token: str | Callable[[], str] | None
    allow_plaintext_token: bool
    connect_timeout: float | None
    # A channel works only in the event loop that made it.
    _shared: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = field(default_factory=dict)

    @property
    def timeout(self) -> float:
        return _DEFAULT_CONNECT_TIMEOUT if self.connect_timeout is None else self.connect_timeout

    def connect(self) -> grpc.aio.Channel:
        options = list(_CHANNEL_OPTIONS)
        if self.address.startswith(("ipv4:", "ipv6:")):
            # grpcio would make the whole list the authority, which HTTP/2 does not allow.
            options.append(("grpc.default_authority", self.address[5:].split(",")[0]))
        if self.tls:
            try:
                tls = self.tls() if callable(self.tls) else self.tls
            except Exception as error:
                message = f"the tls function has failed: {error!r}"
                raise TopicwireError(grpc.StatusCode.UNAUTHENTICATED, "", message) from error
            return grpc.aio.secure_channel(self.address, tls, options)
        if self.token and not (self.allow_plaintext_token or _LOCAL.fullmatch(self.address)):
            fault = "the token would travel without TLS; set tls, or else allow_plaintext_token"
            raise TopicwireError(grpc.StatusCode.INVALID_ARGUMENT, "", f"{self.address}: {fault}")
        return grpc.aio.insecure_channel(self.address, options)

    def shared(self) -> grpc.aio.Channel:
        loop = asyncio.get_event_loop()
        if loop not in self._shared:
            for closed in [it for it in list(self._shared) if it.is_closed()]:
                self._shared.pop(closed, None)
            self._shared[loop] = self.connect()
        return self._shared[loop]

    async def close(self) -> None:
        if channel := self._shared.pop(asyncio.get_running_loop(), None):
            await channel.close()

    async def metadata(self) -> tuple[tuple[str, str], ...]:
        try:
            token = await asyncio.to_thread(self.token) if callable(self.token) else self.token
        except Exception as error:
            message = f"the token function has failed: {error!r}"
            raise TopicwireError(grpc.StatusCode.UNAUTHENTICATED, "", message) from error
        return (("authorization", f"Bearer {token.strip()}"),) if token else ()

    def may_retry(self, error: TopicwireError, has_opened: bool) -> bool:
        """Credentials that have worked before may have been renewed by the next attempt."""
        is_renewable = has_opened and (callable(self.token) or callable(self.tls))
        return error.is_retriable or is_renewable and error.code is grpc.StatusCode.UNAUTHENTICATED

    async def call(
        self,
        method: Callable[[grpc.aio.Channel], Callable[..., Awaitable[_Response]]],
        request: object,
    ) -> _Response:
        """It waits for a server, and then sends the request once."""
        channel, is_connected = await self._wait_for_server()
        try:
            # Without a connection the call fails at once, and its error says why there is none.
            return await method(channel)(
                request,
                metadata=await self.metadata(),
                wait_for_ready=is_connected,
                timeout=_CALL_TIMEOUT,
            )
        except grpc.aio.AioRpcError as error:
            raise convert(error, self.address) from None

    async def probe(self) -> bool:
        """Whether an instance answers on a new connection."""
        with contextlib.suppress(TopicwireError, grpc.RpcError):
            metadata = await self.metadata()
            async with self.connect() as channel:
                stub = access_pb2_grpc.AccessServiceStub(channel)
                request = access_pb2.GetCallerRequest()
                await stub.GetCaller(request, metadata=metadata, timeout=_PROBE_TIMEOUT)
                return True
        return False

    async def _wait_for_server(self) -> tuple[grpc.aio.Channel, bool]:
        loop, channel = asyncio.get_running_loop(), self.shared()
        if channel.get_state() is grpc.ChannelConnectivity.READY:
            return channel, True
        if callable(self.tls):
            # A channel keeps the certificate that it was made with, which may have expired.
            channel = self._shared[loop] = self.connect()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                await channel.channel_ready()
                return channel, True
        return channel, False
