"""OpenTelemetry for handlers. It needs the extra `otel`.

client = topicwire.Client(address, telemetry=topicwire.otel.Telemetry())
"""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from topicwire._records import Record
from topicwire.v1 import consumer_pb2

_MAX_LINKS = 128
_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10]
_PROPAGATOR = TraceContextTextMapPropagator()


class Telemetry:
    """Gives each handler call a span, and records its duration. Providers default to global."""

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("topicwire", tracer_provider=tracer_provider)
        meter = metrics.get_meter("topicwire", meter_provider=meter_provider)
        self._duration = meter.create_histogram(
            "messaging.process.duration", "s", explicit_bucket_boundaries_advisory=_BUCKETS
        )

    def wrap(self, handler: Callable[[Any], Any], open_: consumer_pb2.Open) -> Callable[[Any], Any]:
        group = open_.group.id or open_.queue.id or open_.broadcast.prefix

        async def call_coroutine(argument: Record | list[Record]) -> object:
            with self._observe(argument, group):
                return await handler(argument)

        def call_function(argument: Record | list[Record]) -> object:
            with self._observe(argument, group):
                return handler(argument)

        return call_coroutine if inspect.iscoroutinefunction(handler) else call_function

    @contextlib.contextmanager
    def _observe(self, argument: Record | list[Record], group: str) -> Iterator[None]:
        records = argument if isinstance(argument, list) else [argument]
        labels = {
            "messaging.system": "kafka",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
        }
        if group:
            labels["messaging.consumer.group.name"] = group
        name, topic = "process", records[0].topic
        if all(it.topic == topic for it in records):
            name, labels["messaging.destination.name"] = f"process {topic}", topic
        producers = [
            _PROPAGATOR.extract(it.trace_context, context.Context()) for it in records[:_MAX_LINKS]
        ]
        spans = (trace.get_current_span(it).get_span_context() for it in producers)
        attributes: dict[str, str | int] = dict(labels)
        if isinstance(argument, list):
            parent, attributes["messaging.batch.message_count"] = context.Context(), len(records)
        else:
            parent, attributes["messaging.kafka.offset"] = producers[0], argument.offset
            attributes["messaging.destination.partition.id"] = str(argument.partition)
        began = time.perf_counter()
        with self._tracer.start_as_current_span(
            name,
            parent,
            trace.SpanKind.CONSUMER,
            attributes,
            [trace.Link(it) for it in spans if it.is_valid],
            # An error's text can quote a record, so only its type is recorded.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except BaseException as error:
                labels["error.type"] = type(error).__qualname__
                span.set_attribute("error.type", labels["error.type"])
                span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                self._duration.record(time.perf_counter() - began, labels)
