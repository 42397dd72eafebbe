"""Writes records with Confluent's serializers, and prints what its deserializers make of them.

Arguments: Kafka's address, the registry's URL and a topic. With a second topic, the deserializers
get that one's records, and nothing is written.
"""

import base64
import datetime as dt
import importlib
import json
import sys
import tempfile
import uuid
from decimal import Decimal
from functools import partial
from pathlib import Path

import grpc_tools.protoc
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    record_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.json_format import MessageToDict, ParseDict
from google.type import money_pb2

bootstrap, url, topic, *copy = sys.argv[1:]
registry = SchemaRegistryClient({"url": url})
producer = Producer({"bootstrap.servers": bootstrap, "compression.type": "lz4"})
consumer = Consumer(
    {"bootstrap.servers": bootstrap, "group.id": topic, "enable.auto.commit": False}
)
consumer.assign([TopicPartition(name, 0, 0) for name in copy])
KEY = SerializationContext(topic, MessageField.KEY)
VALUE = SerializationContext(topic, MessageField.VALUE)
BY_RECORD = {"subject.name.strategy": record_subject_name_strategy}


def as_json(value):
    """The forms of docs/decoding.md."""
    if isinstance(value, dt.datetime | dt.time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


def write(type_name, value, deserialize, key=None):
    if copy:
        message = consumer.poll(60)
        key, value = message.key(), message.value()
    else:
        producer.produce(topic, value, key)
    line = {
        "key": AvroDeserializer(registry)(key, KEY),
        "value": deserialize(value, VALUE),
        "id": int.from_bytes(value[1:5]),
        "type_name": type_name,
    }
    print(json.dumps(line, default=as_json))


def record(name, **fields):
    fields = [
        {"name": field, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": field, "type": kind}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "avro.shop", "fields": fields}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def avro():
    country = {"type": "enum", "name": "Country", "namespace": "geo", "symbols": ["DE", "NO"]}
    registry.register_schema("geo/country", Schema(json.dumps(country), "AVRO"))
    to_country = [SchemaReference("geo.Country", "geo/country", 1)]
    address = record("Address", city="string", country="geo.Country")
    registry.register_schema("address", Schema(json.dumps(address), "AVRO", to_country))
    references = [SchemaReference("avro.shop.Address", "address", 1)]
    fields = {
        "id": "long",
        "note": ["null", "string", "int", record("Gift", wrapped="boolean")],
        "total": logical("bytes", "decimal", precision=30, scale=2),
        "tax": logical("fixed", "decimal", precision=9, scale=3, size=8) | {"name": "Tax"},
        "refund": ["null", "Tax"],
        "paid_time": logical("long", "timestamp-micros"),
        "day": logical("int", "date"),
        "slot": logical("long", "time-micros"),
        "token": logical("string", "uuid"),
        "address": "avro.shop.Address",
        "items": {"type": "array", "items": record("Item", sku="string", weight="double")},
        "stock": {"type": "map", "values": ["null", "Item"]},
        "blob": "bytes",
    }
    order = {
        "id": 2**53 + 1,
        "total": Decimal("-1234567890123456789012.50"),
        "tax": Decimal("0.190"),
        "refund": Decimal("-7.000"),
        "paid_time": dt.datetime(2026, 3, 1, 12, 0, 0, 123456, dt.UTC),
        "day": dt.date(1969, 7, 20),
        "slot": dt.time(9, 30, 0, 1),
        "token": uuid.UUID(int=7),
        "address": {"city": "Tromsø", "country": "NO"},
        "items": [{"sku": 'a"1', "weight": 0.25}, {"sku": "", "weight": -1e100}],
        "stock": {"x": None, "y": {"sku": "b", "weight": 2.5}},
        "blob": b"\x00\xff",
    }
    keys = AvroSerializer(registry, '"string"')
    for more, changes in [
        ({}, {"note": None}),
        ({}, {"note": "ring twice"}),
        ({}, {"note": 5}),
        ({"channel": ("string", "web")}, {"note": {"wrapped": True}, "channel": "app"}),
    ]:
        schema = Schema(json.dumps(record("Order", **fields, **more)), "AVRO", references)
        value = AvroSerializer(registry, schema, conf=BY_RECORD)(order | changes, VALUE)
        read = AvroDeserializer(registry, conf=BY_RECORD)
        write("avro.shop.Order", value, read, keys(f"order-{len(more)}", KEY))


def union_of_records():
    def read(value, context):
        deserializer = AvroDeserializer(registry, return_record_name=True, conf=BY_RECORD)
        name, fields = deserializer(value, context)["change"]
        return {"change": {"@type": name, **fields}}

    changes = [record(name, ref="string") for name in ("Paid", "Refunded")]
    serializer = AvroSerializer(
        registry, json.dumps(record("Event", change=changes)), conf=BY_RECORD
    )
    for name in "avro.shop.Paid", "avro.shop.Refunded":
        write("avro.shop.Event", serializer({"change": (name, {"ref": "r"})}, VALUE), read)


def protobuf():
    with tempfile.TemporaryDirectory() as folder:
        includes = [
            Path(__file__).parent,
            Path(grpc_tools.__file__).parent / "_proto",
            Path(money_pb2.__file__).parents[2],
        ]
        flags = [f"-I{path}" for path in includes] + [f"--python_out={folder}"]
        assert grpc_tools.protoc.main(["protoc", *flags, "order.proto", "address.proto"]) == 0
        sys.path.append(folder)
        shop = importlib.import_module("order_pb2")
    order = {
        "order_id": "o-1",
        "stock": {"a": 1},
        "status": "STATUS_PAID",
        "items": [{"sku": "a", "quantity": 2**63}, {}],
        "address": {"city": "Bonn", "lines": ["1", "2"]},
        "paid_time": "2026-03-01T12:00:00.500Z",
        "total": {"currency_code": "EUR", "units": 12, "nanos": 5},
        "voucher": "AP8=",
    }
    for message in [
        shop.Cancelled(order_id="o-0"),
        ParseDict(order, shop.Order()),
        shop.Order(),
        shop.Order.Item(sku="nested"),
    ]:
        value = ProtobufSerializer(type(message), registry, BY_RECORD)(message, VALUE)
        write(message.DESCRIPTOR.full_name, value, partial(read_message, type(message)))


def read_message(kind, value, context):
    message = ProtobufDeserializer(kind)(value, context)
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def json_schema():
    schema = {"title": "Click", "type": "object", "properties": {"page": {"type": "string"}}}
    click = {"page": "/cart", "at": [1, 2.5]}
    value = JSONSerializer(json.dumps(schema), registry, conf=BY_RECORD)(click, VALUE)
    write("Click", value, JSONDeserializer(json.dumps(schema)))


avro()
protobuf()
json_schema()
union_of_records()
assert producer.flush(60) == 0
