// Package oteltopicwire gives each call of a handler an OpenTelemetry span, and records its duration.
package oteltopicwire

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"topicwire"
)

const maxLinks = 128

// Interceptor is for Client.Interceptor.
func Interceptor(tracers trace.TracerProvider, meters metric.MeterProvider) (topicwire.Interceptor, error) {
	tracer := tracers.Tracer("topicwire")
	buckets := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	duration, err := meters.Meter("topicwire").Float64Histogram("messaging.process.duration", metric.WithUnit("s"), buckets)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, call topicwire.Call, handle func(context.Context) error) error {
		name, labels := describe(call)
		ctx, span := startSpan(ctx, tracer, name, labels, call)
		began, errorType := time.Now(), "panic"
		defer func() {
			if errorType != "" {
				// An error's text can quote a record, so only its type is recorded.
				label := attribute.String("error.type", errorType)
				labels = append(labels, label)
				span.SetAttributes(label)
				span.SetStatus(codes.Error, "")
			}
			duration.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(labels...))
			span.End()
		}()
		err := handle(ctx)
		if errorType = ""; err != nil {
			errorType = fmt.Sprintf("%T", err)
		}
		return err
	}, nil
}

func describe(call topicwire.Call) (name string, labels []attribute.KeyValue) {
	labels = []attribute.KeyValue{
		attribute.String("messaging.system", "kafka"),
		attribute.String("messaging.operation.name", "process"),
		attribute.String("messaging.operation.type", "process"),
	}
	if call.Group != "" {
		labels = append(labels, attribute.String("messaging.consumer.group.name", call.Group))
	}
	topic := call.Records[0].Topic
	if slices.ContainsFunc(call.Records, func(it topicwire.Record) bool { return it.Topic != topic }) {
		return "process", labels
	}
	return "process " + topic, append(labels, attribute.String("messaging.destination.name", topic))
}

func startSpan(ctx context.Context, tracer trace.Tracer, name string, labels []attribute.KeyValue, call topicwire.Call) (context.Context, trace.Span) {
	var links []trace.Link
	for _, record := range call.Records[:min(len(call.Records), maxLinks)] {
		producer := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(record.TraceContext()))
		if link := trace.LinkFromContext(producer); link.SpanContext.IsValid() {
			links = append(links, link)
		}
	}
	// The span that started the consumer is no parent of its handlers' spans.
	var parent trace.SpanContext
	details := trace.WithAttributes(attribute.Int("messaging.batch.message_count", len(call.Records)))
	if record := call.Records[0]; !call.IsBatch {
		details = trace.WithAttributes(
			attribute.String("messaging.destination.partition.id", strconv.Itoa(int(record.Partition))),
			attribute.Int64("messaging.kafka.offset", record.Offset),
		)
		if len(links) > 0 {
			parent = links[0].SpanContext
		}
	}
	return tracer.Start(trace.ContextWithSpanContext(ctx, parent), name,
		trace.WithSpanKind(trace.SpanKindConsumer), trace.WithLinks(links...), trace.WithAttributes(labels...), details)
}
