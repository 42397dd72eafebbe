/** OpenTelemetry for handlers. It needs the package `@opentelemetry/api`. */

import {
  type Attributes,
  type Context,
  type MeterProvider,
  ROOT_CONTEXT,
  SpanKind,
  SpanStatusCode,
  type TracerProvider,
  metrics,
  propagation,
  trace,
} from "@opentelemetry/api";

import type { Call, Interceptor } from "./client.js";
import type { TopicRecord } from "./records.js";
import { isPromise } from "./waiting.js";

const MAX_LINKS = 128;
const BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10];

/**
 * For the client's `interceptor`: gives each handler call a span, and records its duration. Call it
 * once the SDK has started. The default providers are global, and so is the propagator.
 */
export function telemetry({
  tracerProvider = trace.getTracerProvider(),
  meterProvider = metrics.getMeterProvider(),
}: { tracerProvider?: TracerProvider; meterProvider?: MeterProvider } = {}): Interceptor {
  const tracer = tracerProvider.getTracer("topicwire");
  const duration = meterProvider
    .getMeter("topicwire")
    .createHistogram("messaging.process.duration", {
      unit: "s",
      advice: { explicitBucketBoundaries: BUCKETS },
    });
  return (call, handle) => {
    const { records, isBatch } = call;
    const [name, labels] = describe(call);
    const producers = records.slice(0, MAX_LINKS).map(producerOf);
    const links = producers
      .flatMap((it) => trace.getSpanContext(it) ?? [])
      .map((context) => ({ context }));
    const details = isBatch
      ? { "messaging.batch.message_count": records.length }
      : {
          "messaging.destination.partition.id": `${records[0].partition}`,
          "messaging.kafka.offset": Number(records[0].offset),
        };
    const options = { kind: SpanKind.CONSUMER, links, attributes: { ...labels, ...details } };
    return tracer.startActiveSpan(name, options, isBatch ? ROOT_CONTEXT : producers[0], (span) => {
      const began = performance.now();
      const end = <Result>(result: Result): Result => {
        duration.record((performance.now() - began) / 1000, labels);
        span.end();
        return result;
      };
      const fail = (error: unknown): never => {
        // An error's text can quote a record, so only its type is recorded.
        labels["error.type"] = error instanceof Error ? error.name : "_OTHER";
        span
          .setAttribute("error.type", labels["error.type"])
          .setStatus({ code: SpanStatusCode.ERROR });
        throw end(error);
      };
      let result;
      try {
        result = handle();
      } catch (error) {
        return fail(error);
      }
      // A plain function's outputs must be returned at once, before another call reuses their bytes.
      return isPromise(result) ? Promise.resolve(result).then(end, fail) : end(result);
    });
  };
}

function describe({ group, records }: Call): [name: string, labels: Attributes] {
  const labels: Attributes = {
    "messaging.system": "kafka",
    "messaging.operation.name": "process",
    "messaging.operation.type": "process",
  };
  if (group) labels["messaging.consumer.group.name"] = group;
  const { topic } = records[0];
  if (records.some((it) => it.topic !== topic)) return ["process", labels];
  return [`process ${topic}`, { ...labels, "messaging.destination.name": topic }];
}

function producerOf(record: TopicRecord): Context {
  return propagation.extract(ROOT_CONTEXT, record.traceContext());
}
