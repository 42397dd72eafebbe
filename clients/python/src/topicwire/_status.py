"""What a consumer knows of itself through all its sessions, and what its user has asked of it."""

import asyncio
import logging
from collections.abc import Iterable

import grpc
from topicwire._callbacks import Callbacks
from topicwire._errors import TopicwireError
from topicwire._log import log
from topicwire._member import Member
from topicwire._partitions import Assignment, Notice, Partition
from topicwire._subscription import Subscription
from topicwire.v1 import common_pb2
from topicwire.v1 import consumer_pb2 as pb

_CATCH_UP = pb.SubscribeRequest(command_id="catch_up", catch_up=pb.CatchUp(until_settled=True))


class Status:
    def __init__(self, options: Subscription, uses_threads: bool) -> None:
        self.stop = asyncio.Event()
        self.member: Member | None = None
        self.callbacks = Callbacks(options, uses_threads, self._send, self._note)
        self.is_ready = False
        self.last_error: BaseException | None = None
        # Other threads read these two, so they are replaced and never changed.
        self.topics: frozenset[str] = frozenset()
        self.partitions: frozenset[Partition] = frozenset()
        self._is_open = False
        self._is_paused = False
        # The topics of the present session, whose events say only what has changed.
        self._matched: frozenset[str] = frozenset()
        self._has_told_topics = False
        # It is set while a CatchUp waits, and resolves to None if its stream ends first.
        self._reply: asyncio.Future[pb.Reply | None] | None = None

    def send_pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            pause = pb.SubscribeRequest(pause=pb.Pause(all=True))
            self._send(pause if is_paused else pb.SubscribeRequest(resume=pb.Resume(all=True)))

    async def skip_earlier_catch_up(self) -> None:
        """One that waits already may have ends from before this call."""
        if self._reply:
            await asyncio.shield(self._reply)

    async def catch_up(self) -> bool:
        """Returns False if it must be tried again. Callers share one command."""
        if not self._is_open:
            return False
        if not self._reply:
            self._reply = asyncio.get_running_loop().create_future()
            self._send(_CATCH_UP)
        reply = await asyncio.shield(self._reply)
        if reply and reply.problem.reason == "INVALID_ARGUMENT":
            raise _convert(reply.problem, grpc.StatusCode.INVALID_ARGUMENT)
        return bool(reply and not reply.HasField("problem"))

    def on_event(self, event: pb.SubscribeResponse) -> None:
        match event.WhichOneof("event"):
            case "opened":
                self._is_open, self._matched = True, frozenset()
                if self._is_paused:
                    self._send(pb.SubscribeRequest(pause=pb.Pause(all=True)))
            case "readiness":
                self.is_ready = event.readiness.ready
                if event.readiness.HasField("problem"):
                    self._note(_convert(event.readiness.problem, grpc.StatusCode.UNAVAILABLE))
                elif self.is_ready:
                    self.last_error = None
            case "topics_matched":
                self._on_topics(event.topics_matched)
            case "assigned":
                # A retry topic is not among the matched ones, and is the server's affair.
                listed = event.assigned.partitions
                assigned = [Assignment.of(it) for it in listed if it.topic in self.topics]
                self.partitions |= {Partition(*it) for it in assigned}
                self.callbacks.on_assigned(assigned, event.assigned.confirm_id)
            case "drained":
                self._revoke(keys(event.drained.partitions), event.drained.confirm_id)
            case "revoked":
                self._revoke(keys(event.revoked.partitions))
            case "notice":
                notice = Notice.of(event.notice)
                level = logging.INFO if notice.reason == "CIRCUIT_CLOSED" else logging.WARNING
                log.log(level, "%s: %s", notice.reason, notice.message)
                self.callbacks.on_notice(notice)
            case "reply" if event.reply.command_id == _CATCH_UP.command_id:
                self._answer(event.reply)
            case "reply" if event.reply.HasField("problem"):
                problem = event.reply.problem
                log.error("a command was refused: %s: %s", problem.reason, problem.message)

    def end_stream(self) -> None:
        self._is_open = self.is_ready = False
        self._answer(None)
        self.callbacks.end_drains()

    def lose_partitions(self) -> None:
        if self.partitions:
            self._revoke(self.partitions)

    def _on_topics(self, change: pb.TopicsMatched) -> None:
        self._matched = self._matched.difference(change.removed).union(change.added)
        if self._matched != self.topics or not self._has_told_topics:
            self.topics, self._has_told_topics = self._matched, True
            self.callbacks.on_topics(sorted(self.topics))

    def _revoke(self, partitions: frozenset[Partition], confirm_id: int = 0) -> None:
        self.partitions -= partitions
        if self.member:
            self.callbacks.on_revoked(partitions, confirm_id, self.member.pool)

    def _answer(self, reply: pb.Reply | None) -> None:
        waiting, self._reply = self._reply, None
        if waiting:
            waiting.set_result(reply)

    def _send(self, request: pb.SubscribeRequest) -> None:
        if self.member and self._is_open:
            self.member.writer.send(request)

    def _note(self, error: BaseException) -> None:
        self.last_error = error


def keys(partitions: Iterable[common_pb2.TopicPartition]) -> frozenset[Partition]:
    return frozenset(Partition(it.topic, it.partition) for it in partitions)


def _convert(problem: common_pb2.Problem, code: grpc.StatusCode) -> TopicwireError:
    return TopicwireError(code, problem.reason, problem.message)
