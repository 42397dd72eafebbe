"""Prints how many records a second Confluent's serializer takes, alone and with its producer.

Arguments: Kafka's address, the registry's URL, a topic, a schema's id, and the value as JSON. The
serializer is given that value already parsed.
"""

import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import grpc_tools.protoc
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

SECONDS = 1
bootstrap, url, topic, schema_id, text = sys.argv[1:]
schema = SchemaRegistryClient({"url": url}).get_schema(int(schema_id))
# A serializer registers its schema once, which this registry takes in memory.
registry = SchemaRegistryClient.new_client({"url": "mock://"})
producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True})
context, value = SerializationContext(topic, MessageField.VALUE), json.loads(text)
conf = {"subject.name.strategy.type": "TOPIC"}

if schema.schema_type == "PROTOBUF":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "r.proto").write_text(schema.schema_str)
        flags = [f"-I{folder}", f"--python_out={folder}"]
        assert grpc_tools.protoc.main(["protoc", *flags, "r.proto"]) == 0
        sys.path.append(folder)
        value = importlib.import_module("r_pb2").R(**value)
    serialize = ProtobufSerializer(type(value), registry, conf)
elif schema.schema_type == "JSON":
    serialize = JSONSerializer(schema.schema_str, registry, conf=conf)
else:
    serialize = AvroSerializer(registry, schema.schema_str, conf=conf)


def rate(writes):
    began, count = time.monotonic(), 0
    while time.monotonic() - began < SECONDS:
        for _ in range(100):
            payload = serialize(value, context)
            if writes:
                producer.produce(topic, payload)
        producer.poll(0)
        count += 100
    assert producer.flush(60) == 0
    return count / (time.monotonic() - began)


producer.produce(topic, serialize(value, context))
producer.flush(60)
print(json.dumps({"alone": rate(False), "with_producer": rate(True)}))
