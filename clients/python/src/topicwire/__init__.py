"""Kafka workers on topicwire. `topicwire.v1` has the generated messages and stubs."""

from topicwire._client import Client
from topicwire._errors import Nack, TopicwireError
from topicwire._records import Output, Record
from topicwire._subscription import Subscription

__all__ = ["Client", "Nack", "Output", "Record", "Subscription", "TopicwireError"]
