"""Says when a consumer group gets into trouble, and when it is out of it. Replace `notify`."""

import os
import random
import sys
import time

import grpc
from topicwire.v1 import lag_pb2 as pb
from topicwire.v1 import lag_pb2_grpc

TROUBLE = (
    pb.LAG_STATUS_FALLING_BEHIND,
    pb.LAG_STATUS_STOPPED,
    pb.LAG_STATUS_STALLED,
    pb.LAG_STATUS_DATA_LOST,
)


def notify(state: str, group: str, explanation: str) -> None:
    print(state, repr(group), explanation)


def watch(channel: grpc.Channel, firing: set[str]) -> None:
    def resolve(group: str, explanation: str) -> None:
        if group in firing:
            firing.remove(group)
            notify("RESOLVED", group, explanation)

    # A group that is missing from the first pass was deleted while we were disconnected.
    unseen = set(firing)
    request = pb.WatchLagRequest(totals_only=True, status_changes_only=True)
    for event in lag_pb2_grpc.LagServiceStub(channel).WatchLag(request):
        group = event.group
        unseen.discard(group.group_id)
        if event.HasField("synced"):
            while unseen:
                resolve(unseen.pop(), "It was deleted.")
        elif event.HasField("group_deleted"):
            resolve(event.group_deleted, "It was deleted.")
        elif group.status in TROUBLE:
            if group.group_id not in firing:
                firing.add(group.group_id)
                notify("FIRING", group.group_id, group.explanation)
        # Unknown is not recovery: Kafka may be unavailable, or the instance may be new.
        elif event.HasField("group") and group.status != pb.LAG_STATUS_UNKNOWN:
            resolve(group.group_id, group.explanation)


def main() -> None:
    firing: set[str] = set()
    server = os.getenv("TOPICWIRE_SERVER", "127.0.0.1:50051")
    with grpc.insecure_channel(server, [("grpc.keepalive_time_ms", 20_000)]) as channel:
        while True:
            try:
                watch(channel, firing)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                print(f"watching again: {error.details()}", file=sys.stderr)
                time.sleep(random.uniform(1, 2))


if __name__ == "__main__":
    main()
