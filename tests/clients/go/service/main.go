package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"topicwire"
	"topicwire/oteltopicwire"
)

var (
	args    = map[string]string{}
	spans   = tracetest.NewSpanRecorder()
	metrics = metric.NewManualReader()
)

func must[Value any](value Value, err error) Value {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func file(name string) string { return filepath.Join(args["files"], name) }

func exists(name string) bool {
	_, err := os.Stat(file(name))
	return err == nil
}

func show(partitions []topicwire.TopicPartition) string {
	var numbers []string
	for _, it := range partitions {
		numbers = append(numbers, fmt.Sprint(it.Partition))
	}
	return strings.Join(numbers, ",")
}

func passGate(ctx context.Context, name string) error {
	for exists("hold_"+name) && ctx.Err() == nil {
		time.Sleep(20 * time.Millisecond)
	}
	if exists("fail_" + name) {
		return errors.New("the database is down")
	}
	return ctx.Err()
}

func handle(ctx context.Context, record topicwire.Record) error {
	traceID := "-"
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		traceID = span.TraceID().String()
	}
	fmt.Println("began", record.Partition, record.Offset, traceID)
	err := passGate(ctx, "handler")
	if err == nil {
		fmt.Println("handled", record.Partition, record.Offset)
	}
	return err
}

func onAssigned(ctx context.Context, partitions []topicwire.Assignment) (map[topicwire.TopicPartition]int64, error) {
	var starts []string
	for _, it := range partitions {
		starts = append(starts, fmt.Sprint(it.Partition, "@", it.Offset))
	}
	slices.Sort(starts)
	fmt.Println("assigned", strings.Join(starts, ","))
	err := passGate(ctx, "assigned")
	offsets := map[topicwire.TopicPartition]int64{}
	for _, it := range partitions {
		if stored, err := os.ReadFile(file(fmt.Sprint("offset_", it.Partition))); err == nil {
			offsets[it.TopicPartition] = must(strconv.ParseInt(string(stored), 10, 64))
		}
	}
	return offsets, err
}

func onRevoked(ctx context.Context, partitions []topicwire.TopicPartition, lost bool) error {
	fmt.Println(map[bool]string{true: "lost", false: "revoked"}[lost], show(partitions))
	return passGate(ctx, "revoked")
}

func describeTelemetry(ctx context.Context) (any, error) {
	var lines []string
	for _, it := range spans.Ended() {
		lines = append(lines, fmt.Sprintf("%s %s %s %t", it.Name(), it.SpanKind(), it.Links()[0].SpanContext.SpanID(), it.Status().Code != codes.Error))
	}
	var collected metricdata.ResourceMetrics
	err := metrics.Collect(ctx, &collected)
	duration, count := collected.ScopeMetrics[0].Metrics[0], uint64(0)
	for _, point := range duration.Data.(metricdata.Histogram[float64]).DataPoints {
		count += point.Count
	}
	return fmt.Sprintf("%s %s %d; %s; %s", duration.Name, duration.Unit, count, lines[0], lines[len(lines)-1]), err
}

func status(consumer *topicwire.Consumer) string {
	isRunning, lastError := true, any("-")
	select {
	case <-consumer.Done():
		isRunning = false
	default:
	}
	if err := consumer.LastError(); err != nil {
		lastError = err
	}
	return fmt.Sprintf("ready=%t running=%t partitions=%s topics=%s error=%v", consumer.IsReady(), isRunning,
		show(consumer.Partitions()), strings.Join(consumer.Topics(), ","), lastError)
}

func obey(ctx context.Context, client *topicwire.Client, consumer *topicwire.Consumer, name, word string) (any, error) {
	switch name {
	case "status":
		return status(consumer), nil
	case "catch_up":
		go func() {
			if err := consumer.CaughtUp(ctx); err != nil {
				fmt.Println("not caught up:", err)
			} else {
				fmt.Println("caught up")
			}
		}()
	case "pause":
		consumer.Pause()
	case "resume":
		consumer.Resume()
	case "stop":
		return "ok", consumer.Stop()
	case "close":
		return "ok", client.Close()
	case "produce":
		results, err := client.Produce(ctx, topicwire.Output{Topic: word, Value: []byte("v"), Partition: new(int32)})
		if err != nil {
			return nil, err
		}
		return results[0].GetOffset(), nil
	case "create":
		topic, err := client.CreateTopic(ctx, topicwire.NewTopic{Name: word, Partitions: 3, Configs: map[string]string{"retention.ms": "86400001"}})
		return topic.GetPartitionCount(), err
	case "lag":
		return must(client.GetLag(ctx, word)).GetTotalLag(), nil
	case "groups":
		var ids []string
		for _, group := range must(client.ListGroups(ctx, word)) {
			ids = append(ids, group.GroupId)
		}
		return strings.Join(ids, ","), nil
	case "delete":
		return int(must(client.DeleteGroups(ctx, topicwire.GroupDeletion{IDs: []string{word}})).Results[0].Outcome), nil
	case "watch":
		go func() {
			for event, err := range client.WatchTopics(ctx, word) {
				fmt.Println("topic", must(event, err).Kind, event.Topic.GetName(), event.Topic.GetPartitionCount())
			}
		}()
	case "telemetry":
		return describeTelemetry(ctx)
	}
	return "ok", nil
}

func newClient() *topicwire.Client {
	client := &topicwire.Client{Address: args["address"]}
	if args["tls"] != "" {
		client.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		client.TLS.RootCAs.AppendCertsFromPEM(must(os.ReadFile(file("ca.pem"))))
		client.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			certificate, err := tls.LoadX509KeyPair(file("client.pem"), file("client.key"))
			return &certificate, err
		}
	}
	if args["impatient"] != "" {
		client.ConnectTimeout = time.Second
	}
	if args["otel"] != "" {
		tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		client.Interceptor = must(oteltopicwire.Interceptor(tracers, metric.NewMeterProvider(metric.WithReader(metrics))))
	}
	return client
}

func main() {
	for _, argument := range os.Args[1:] {
		name, value, _ := strings.Cut(argument, "=")
		args[name] = value
	}
	subscription := topicwire.Subscription{
		Pattern:   args["pattern"],
		Group:     args["group"],
		Groupless: args["group"] == "",
		OnTopics:  func(topics []string) { fmt.Println("topics", strings.Join(topics, ",")) },
		OnNotice:  func(notice topicwire.Notice) { fmt.Println("notice", notice.Reason) },
	}
	if args["start"] == "earliest" {
		subscription.Start = topicwire.Earliest
	}
	if args["callbacks"] != "" {
		subscription.OnAssigned, subscription.OnRevoked = onAssigned, onRevoked
	}
	ctx, client := context.Background(), newClient()
	consumer := must(client.Start(ctx, subscription, handle))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		name, word, _ := strings.Cut(lines.Text(), " ")
		if answer, err := obey(ctx, client, consumer, name, word); err != nil {
			fmt.Println("= failed:", err)
		} else {
			fmt.Println("=", answer)
		}
	}
}
