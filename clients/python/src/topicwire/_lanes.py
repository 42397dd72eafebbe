"""Keeps the records that wait for a handler, and decides which of them go next."""

import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat, starmap, takewhile

from topicwire._records import Record, wrap
from topicwire.v1 import consumer_pb2 as pb

Partitions = Collection[tuple[str, int]]


@dataclass(eq=False, slots=True)
class Lane:
    records: deque[Record] = field(default_factory=deque)
    # Records of lower rounds have been taken back by the server.
    round: int = 0
    # While a handler has records of the lane, this is their round.
    busy_round: int | None = None
    # Records up to this delivery id do not wait for a batch to fill.
    urgent_through: int = 0


class Lanes:
    """With ORDER_PARTITION each partition has a lane.

    Otherwise all share one, and the records that overtake have another.
    """

    def __init__(self, is_ordered: bool, size: int, wait: float) -> None:
        self._is_ordered = is_ordered
        self._size = size
        self._wait = wait
        self._lanes: dict[tuple[str, int] | bool, Lane] = {}
        # These are exactly the lanes that have records and are not busy.
        self._free: deque[Lane] = deque()

    def add(self, batch: pb.Batch) -> None:
        records = wrap(batch, time.monotonic() + self._wait)
        key = (batch.topic, batch.partition) if self._is_ordered else batch.overtakes
        lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane())
        if self._is_ordered and batch.round > lane.round:
            self._replace(lane, [])
            lane.round = batch.round
        if batch.round < lane.round or not records:
            return
        if not lane.records and lane.busy_round is None:
            (self._free.appendleft if batch.overtakes else self._free.append)(lane)
        lane.records.extend(records)
        if batch.urgent or batch.isolated:
            lane.urgent_through = records[-1]._id

    def due(self) -> float:
        """When the next call may begin. It is infinite if no free lane has records."""
        due, count = math.inf, 0
        for lane in self._free:
            first = lane.records[0]
            count += len(lane.records)
            if count >= self._size or first._id <= lane.urgent_through:
                return -math.inf
            due = min(due, first._source.due)
        return due

    def count_calls(self) -> int:
        """About how many calls could run at once on the records that wait."""
        if self._is_ordered:
            return len(self._free)
        return sum(math.ceil(len(lane.records) / self._size) for lane in self._free)

    def take(self) -> tuple[list[Record], Sequence[Lane]]:
        """Returns the next call's records, if it is due, and the lanes to give to `finish`."""
        free = self._free
        if self._size > 1 or not free:
            return self._take_batch() if self.due() <= time.monotonic() else ([], ())
        lane = free[0]
        if self._is_ordered:
            lane.busy_round = lane.round
        if self._is_ordered or len(lane.records) == 1:
            free.popleft()
        return [lane.records.popleft()], (lane,)

    def finish(self, lanes: Sequence[Lane], is_acked: bool) -> None:
        for lane in lanes if self._is_ordered else ():
            # The server takes back what follows a nack or a release, unless it already has.
            if not is_acked and lane.busy_round == lane.round:
                lane.records.clear()
                lane.round += 1
            lane.busy_round = None
            if lane.records:
                self._free.append(lane)

    def waiting(self) -> list[Record]:
        return [record for lane in self._lanes.values() for record in lane.records]

    def remove(self, partitions: Partitions) -> list[Record]:
        """Takes out the waiting records of these partitions."""
        removed: list[Record] = []
        for key, lane in self._lanes.items():
            if not self._is_ordered or key in partitions:
                removed += (it for it in lane.records if is_in(partitions, it))
                self._replace(lane, [it for it in lane.records if not is_in(partitions, it)])
        return removed

    def forget(self, partitions: Partitions) -> None:
        """Call it after `remove`. A partition that comes back begins its rounds anew."""
        for key in partitions:
            self._lanes.pop(key, None)

    def clear(self) -> None:
        """Drops the waiting records, and the idle lanes, whose rounds may count a lost nack."""
        self._free.clear()
        for lane in self._lanes.values():
            lane.records.clear()
        self._lanes = {key: it for key, it in self._lanes.items() if it.busy_round is not None}

    def _replace(self, lane: Lane, kept: list[Record]) -> None:
        if lane.records and not kept and lane.busy_round is None:
            self._free.remove(lane)
        # A runner may hold on to the queue.
        lane.records.clear()
        lane.records.extend(kept)

    def _take_batch(self) -> tuple[list[Record], Sequence[Lane]]:
        records: list[Record] = []
        lanes: list[Lane] = []
        free = self._free
        first = free[0].records[0]._source

        def fits(record: Record) -> bool:
            return record._source is first or not (record._source.is_isolated or first.is_isolated)

        while free and len(records) < self._size:
            lane, before = free[0], len(records)
            waiting = lane.records
            count = min(self._size - before, len(waiting))
            # Only the records up to an urgent one can be isolated.
            if first.is_isolated or waiting[0]._id <= lane.urgent_through:
                count = len(list(takewhile(fits, islice(waiting, count))))
            records += starmap(waiting.popleft, repeat((), count))
            if len(records) == before:
                break
            if self._is_ordered:
                lane.busy_round = lane.round
                lanes.append(lane)
            if self._is_ordered or not waiting:
                free.popleft()
        return records, lanes


def is_in(partitions: Partitions, record: Record) -> bool:
    return (record._source.topic, record._source.partition) in partitions
