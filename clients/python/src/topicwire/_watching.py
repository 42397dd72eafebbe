"""Follows the cluster's topics through reconnects."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Literal

import grpc
from topicwire._connection import Connector
from topicwire._errors import TopicwireError, convert
from topicwire._log import log
from topicwire._reopening import FIRST_DELAY, LONGEST_DELAY
from topicwire.v1 import topic_pb2, topic_pb2_grpc


@dataclass(frozen=True)
class TopicEvent:
    kind: Literal["existing", "synced", "created", "changed", "deleted"]
    topic: topic_pb2.Topic
    """It is empty in the event "synced"."""


class _Known:
    """Turns the list with which each stream begins into the changes since the last stream."""

    def __init__(self) -> None:
        self._topics: dict[str, topic_pb2.Topic] = {}
        self._has_synced = False
        # The topics that the present stream has yet to list.
        self._unlisted: set[str] = set()

    def begin_stream(self) -> None:
        self._unlisted = set(self._topics)

    def apply(self, response: topic_pb2.WatchTopicsResponse) -> Iterator[TopicEvent]:
        match kind := response.WhichOneof("event"):
            case "existing" | "created" | "changed":
                yield from self._put(getattr(response, kind))
            case "deleted":
                yield TopicEvent("deleted", self._topics.pop(response.deleted.name))
            case "synced":
                while self._unlisted:
                    yield TopicEvent("deleted", self._topics.pop(self._unlisted.pop()))
                if not self._has_synced:
                    self._has_synced = True
                    yield TopicEvent("synced", topic_pb2.Topic())
            case "stale":
                log.warning("%s: %s", response.stale.reason, response.stale.message)

    def _put(self, topic: topic_pb2.Topic) -> Iterator[TopicEvent]:
        self._unlisted.discard(topic.name)
        old, self._topics[topic.name] = self._topics.get(topic.name), topic
        if old and old.id != topic.id:
            yield TopicEvent("deleted", old)
        if not old or old.id != topic.id:
            yield TopicEvent("created" if self._has_synced else "existing", topic)
        elif old != topic:
            yield TopicEvent("changed", topic)


async def watch_topics(
    connector: Connector, request: topic_pb2.WatchTopicsRequest
) -> AsyncGenerator[TopicEvent, None]:
    give_up_at = time.monotonic() + connector.timeout
    known, has_opened, delay = _Known(), False, FIRST_DELAY
    while True:
        known.begin_stream()
        try:
            async with connector.connect() as channel:
                stub = topic_pb2_grpc.TopicServiceStub(channel)
                async for response in stub.WatchTopics(
                    request, metadata=await connector.metadata()
                ):
                    has_opened, delay = True, FIRST_DELAY
                    for event in known.apply(response):
                        yield event
        except (grpc.aio.AioRpcError, TopicwireError) as cause:
            error = (
                cause if isinstance(cause, TopicwireError) else convert(cause, connector.address)
            )
            is_unreachable = not (has_opened or error.reason or time.monotonic() < give_up_at)
            if is_unreachable or not connector.may_retry(error, has_opened):
                raise error from None
            log.warning("the watch of topics has ended, and begins again: %s", error)
        await asyncio.sleep(delay * random.uniform(0.5, 1))
        delay = min(2 * delay, LONGEST_DELAY)
