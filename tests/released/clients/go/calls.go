// Package released makes every call and sets every option that the release documents. It is
// compiled, and never run.
package released

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"topicwire"
	pb "topicwire/v1"
)

func handle(_ context.Context, record topicwire.Record) error {
	var carrier map[string]string = record.TraceContext()
	fmt.Printf("%s %d %d %v\n", record.Topic, record.Partition, record.Offset, carrier)
	fmt.Println(string(record.Key), string(record.Value), record.Timestamp.IsZero())
	for _, header := range record.Headers {
		fmt.Printf("%s=%s\n", header.Name, header.Value)
	}
	if record.KeyDecoding.GetProblem() != nil || record.ValueDecoding.GetProblem() != nil {
		return &topicwire.Nack{Reason: "unreadable", DeadLetter: true}
	} else if record.Retries < 3 {
		return &topicwire.Nack{Reason: "not yet", Delay: time.Second}
	}
	return nil
}

func price(_ context.Context, order topicwire.Record) ([]topicwire.Output, error) {
	return []topicwire.Output{{Topic: "invoices", Key: order.Key, Value: order.Value}}, nil
}

func consume(ctx context.Context, client *topicwire.Client) error {
	orders := topicwire.Subscription{
		Pattern:           "orders.*",
		Group:             "billing",
		Start:             topicwire.Earliest,
		Concurrency:       8,
		OnePerKey:         true,
		MaxAttempts:       5,
		DeadLetterTopic:   "billing-dead",
		Backoff:           []time.Duration{time.Second, time.Minute},
		RetryTopic:        "billing-retry",
		Filter:            &pb.RecordFilter{KeyPrefixes: []string{"tenant-7/"}},
		Decode:            true,
		StopAtEnd:         true,
		MaxProcessingTime: 10 * time.Minute,
		Open:              &pb.Open{Window: &pb.Window{MaxRecords: 5000}, DrainTimeout: durationpb.New(time.Minute)},
	}
	pricing := topicwire.Subscription{Topics: []string{"orders"}, Group: "pricing", Transactional: true}
	jobs := topicwire.Subscription{Topics: []string{"videos"}, Queue: "jobs", BatchSize: 10, BatchWait: time.Second}
	settings := topicwire.Subscription{Topics: []string{"settings"}, Broadcast: "cache", Start: topicwire.Latest}
	return errors.Join(
		client.Consume(ctx, orders, handle),
		client.Transform(ctx, pricing, price),
		client.ConsumeBatches(ctx, jobs, func(context.Context, []topicwire.Record) error { return nil }),
		client.TransformBatches(ctx, settings, func(context.Context, []topicwire.Record) ([]topicwire.Output, error) {
			return nil, nil
		}),
	)
}

func call(ctx context.Context, client *topicwire.Client) error {
	results, err := client.Produce(ctx, topicwire.Output{Topic: "orders"}, topicwire.Output{
		Topic:     "orders",
		Headers:   []topicwire.Header{{Name: "source", Value: []byte("web")}},
		Partition: new(int32),
		Timestamp: time.Now(),
	})
	var failure *topicwire.Error
	if errors.As(err, &failure) && failure.Code == codes.PermissionDenied && !failure.IsRetriable() {
		return errors.New(failure.Reason + failure.Message)
	}
	for _, result := range results {
		fmt.Println(result.GetPartition(), result.GetOffset())
	}
	connection, err := client.Conn()
	if err != nil {
		return err
	}
	_, err = pb.NewGroupServiceClient(connection).ListGroups(ctx, &pb.ListGroupsRequest{})
	return errors.Join(err, client.Close())
}

// Run reaches all of the above.
func Run(ctx context.Context) error {
	client := topicwire.Client{
		Address:        "host:443",
		TLS:            &tls.Config{},
		Token:          func(context.Context) (string, error) { return "secret", nil },
		ConnectTimeout: 5 * time.Second,
		Logger:         slog.Default(),
	}
	return errors.Join(handle(ctx, topicwire.Record{Value: []byte("v")}), consume(ctx, &client), call(ctx, &topicwire.Client{}))
}
