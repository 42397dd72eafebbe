from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc
from topicwire._connection import Connector
from topicwire._consumer import Consumer
from topicwire._errors import TopicwireError
from topicwire._records import Output, Record, add_requests
from topicwire._stopping import stop_on_sigterm
from topicwire._subscription import Subscription, names
from topicwire._watching import TopicEvent, watch_topics
from topicwire.v1 import consumer_pb2, group_pb2, lag_pb2, producer_pb2, topic_pb2
from topicwire.v1.common_pb2 import GroupFilter, Problem, TopicFilter
from topicwire.v1.group_pb2_grpc import GroupServiceStub
from topicwire.v1.lag_pb2_grpc import LagServiceStub
from topicwire.v1.producer_pb2_grpc import ProducerServiceStub
from topicwire.v1.topic_pb2_grpc import TopicServiceStub

if TYPE_CHECKING:
    from topicwire.otel import Telemetry

_T = TypeVar("_T")
Outputs = Output | Iterable[Output | None] | None
Handler = Callable[[_T], Outputs | Awaitable[Outputs]]


class Client:
    """Reaches one topicwire server, or a load balancer in front of several."""

    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        tls: grpc.ChannelCredentials | Callable[[], grpc.ChannelCredentials] | None = None,
        token: str | Callable[[], str] | None = None,
        allow_plaintext_token: bool = False,
        connect_timeout: float | None = None,
        telemetry: "Telemetry | None" = None,
    ) -> None:
        """A `token` that is a function is called for each call, and each time a session opens. A
        `tls` that is a function is called for each connection, so it can renew a certificate.

        Without `tls` a token goes only to this machine, unless `allow_plaintext_token` is set, as
        where a mesh provides TLS.

        A call waits `connect_timeout` seconds for a server, and so does a consumer that has never
        reached one. The default is 30, but for a consumer from `start` it is to try for ever.
        """
        self._connector = Connector(address, tls, token, allow_plaintext_token, connect_timeout)
        self._telemetry = telemetry

    def start(self, handler: Handler[Record], **options: Unpack[Subscription]) -> Consumer:
        """Like `consume`, but it returns at once, and leaves signals to the program."""
        return self._start(handler, options, None, self._connector.connect_timeout)

    def start_batches(
        self,
        handler: Handler[list[Record]],
        *,
        size: int = 100,
        wait: float = 1,
        **options: Unpack[Subscription],
    ) -> Consumer:
        return self._start(handler, options, (size, wait), self._connector.connect_timeout)

    async def consume(self, handler: Handler[Record], **options: Unpack[Subscription]) -> None:
        """Calls `handler` for each record, until SIGTERM or until its task is cancelled.

        Returning acks the record, together with any Outputs that are returned. An exception nacks
        it. A plain function runs on threads. Raises TopicwireError where no retry can help, and if
        a stop could not commit; TypeError if the handler returns anything else; and RuntimeError
        if calls that hang have taken every thread.
        """
        await self._consume(handler, options, None)

    async def consume_batches(
        self,
        handler: Handler[list[Record]],
        *,
        size: int = 100,
        wait: float = 1,
        **options: Unpack[Subscription],
    ) -> None:
        """Like `consume`, with up to `size` records, which wait at most `wait` seconds."""
        await self._consume(handler, options, (size, wait))

    async def produce(self, *outputs: Output) -> list[producer_pb2.ProduceResponse.Result]:
        """Returns when all are stored. After an error, some of them may be."""
        results: list[producer_pb2.ProduceResponse.Result] = []
        ack = consumer_pb2.Ack()
        add_requests(outputs, ack.produce.add)
        for request in ack.produce:
            response = await self._connector.call(
                lambda it: ProducerServiceStub(it).Produce, request
            )
            _raise_first(it.problem for it in response.results if it.HasField("problem"))
            results += response.results
        return results

    async def create_topic(
        self,
        name: str,
        *,
        partitions: int = 0,
        replication_factor: int = 0,
        configs: Mapping[str, str] | None = None,
        if_not_exists: bool = False,
    ) -> topic_pb2.Topic:
        """A number that is 0 is the broker's default."""
        request = topic_pb2.CreateTopicRequest(
            topic=name,
            partition_count=partitions,
            replication_factor=replication_factor,
            configs=[topic_pb2.TopicConfig(name=k, value=v) for k, v in (configs or {}).items()],
            if_not_exists=if_not_exists,
        )
        response = await self._connector.call(lambda it: TopicServiceStub(it).CreateTopic, request)
        return response.topic

    def watch_topics(
        self, topics: str | Sequence[str] | None = None, *, pattern: str | None = None
    ) -> AsyncGenerator[TopicEvent, None]:
        """Yields each topic as "existing", then "synced", and then every change.

        After a reconnect it yields what has changed meanwhile. By default it watches all topics.
        """
        request = topic_pb2.WatchTopicsRequest()
        if topics is not None or pattern is not None:
            request.topics.CopyFrom(TopicFilter(names=names(topics), pattern=pattern or ""))
        return watch_topics(self._connector, request)

    async def get_lag(self, group: str) -> lag_pb2.GroupLag:
        """A number that is unset in the result is unknown, and not zero."""
        request = lag_pb2.GetLagRequest(groups=GroupFilter(ids=[group]))
        (lag,) = (await self._connector.call(lambda it: LagServiceStub(it).GetLag, request)).groups
        return lag

    async def list_groups(self, *, pattern: str | None = None) -> list[group_pb2.GroupSummary]:
        """It raises if a broker does not answer, since the list would be incomplete."""
        selection = None if pattern is None else GroupFilter(pattern=pattern)
        request = group_pb2.ListGroupsRequest(groups=selection)
        groups: list[group_pb2.GroupSummary] = []
        while True:
            page = await self._connector.call(lambda it: GroupServiceStub(it).ListGroups, request)
            _raise_first(page.problems)
            groups += page.groups
            if not page.next_page_token:
                return groups
            request.page_token = page.next_page_token

    async def delete_groups(
        self, groups: str | Sequence[str] | None = None, *, pattern: str = "", dry_run: bool = False
    ) -> group_pb2.DeleteGroupsResponse:
        """Each result says what became of a group.

        One with members is kept, and so is one that `pattern` takes and that was active in the last
        10 minutes.
        """
        selection = GroupFilter(ids=names(groups), pattern=pattern)
        request = group_pb2.DeleteGroupsRequest(groups=selection, dry_run=dry_run)
        return await self._connector.call(lambda it: GroupServiceStub(it).DeleteGroups, request)

    @property
    def channel(self) -> grpc.aio.Channel:
        """For the stubs in `topicwire.v1`. Give each call `metadata=await client.metadata()`."""
        return self._connector.shared()

    async def metadata(self) -> tuple[tuple[str, str], ...]:
        return await self._connector.metadata()

    async def close(self) -> None:
        """Closes `channel`. Consumers have their own, and a later call opens a new one."""
        await self._connector.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _start(
        self,
        handler: Handler[Any],
        options: Subscription,
        batches: tuple[int, float] | None,
        connect_timeout: float | None,
    ) -> Consumer:
        return Consumer(
            self._connector,
            handler,
            options,
            batches=batches,
            connect_timeout=connect_timeout,
            telemetry=self._telemetry,
        )

    async def _consume(
        self, handler: Handler[Any], options: Subscription, batches: tuple[int, float] | None
    ) -> None:
        consumer = self._start(handler, options, batches, self._connector.timeout)
        with stop_on_sigterm(consumer):
            async with consumer:
                await consumer.wait()


def _raise_first(problems: Iterable[Problem]) -> None:
    for problem in problems:
        raise TopicwireError(grpc.StatusCode.UNKNOWN, problem.reason, problem.message)
