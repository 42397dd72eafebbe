"""Kafka workers on topicwire. `topicwire.v1` has the generated messages and stubs."""

from topicwire._client import Client
from topicwire._consumer import Consumer
from topicwire._errors import Nack, TopicwireError
from topicwire._partitions import Assignment, Notice, Partition
from topicwire._records import Output, Record
from topicwire._subscription import Subscription
from topicwire._watching import TopicEvent

__all__ = [
    "Assignment",
    "Client",
    "Consumer",
    "Nack",
    "Notice",
    "Output",
    "Partition",
    "Record",
    "Subscription",
    "TopicEvent",
    "TopicwireError",
]
