package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"topicwire"
	pb "topicwire/v1"
)

var args = map[string]string{}

func has(name string) bool { return args[name] != "" }

func number(name string) int {
	value, _ := strconv.Atoi(args[name])
	return value
}

func millis(name string, otherwise int) time.Duration {
	return time.Duration(cmp.Or(number(name), otherwise)) * time.Millisecond
}

func show(data []byte) string {
	if data == nil {
		return "null"
	}
	return fmt.Sprintf("x%x", data)
}

func order(record topicwire.Record) string {
	for _, header := range record.Headers {
		if header.Name == "order" {
			return string(header.Value)
		}
	}
	return "-"
}

func handleBatch(ctx context.Context, records []topicwire.Record) (outputs []topicwire.Output, err error) {
	if has("work_ms") {
		log.Print("began")
		select {
		case <-time.After(millis("work_ms", 0)):
		case <-ctx.Done():
			log.Print("was cancelled")
			return nil, ctx.Err()
		}
	}
	for _, record := range records {
		isIn := func(name string) bool { return slices.Contains(strings.Split(args[name], ","), order(record)) }
		switch {
		case isIn("hopeless"):
			return nil, fmt.Errorf("wrapped: %w", &topicwire.Nack{Reason: "hopeless", DeadLetter: true})
		case isIn("fail_always"):
			return nil, errors.New("cannot handle " + order(record))
		case isIn("fail_once") && record.Retries == 0:
			panic("cannot handle " + order(record))
		}
	}
	for _, it := range records {
		var headers []string
		for _, header := range it.Headers {
			headers = append(headers, header.Name+"="+show(header.Value))
		}
		schema := "-"
		if it.ValueDecoding != nil {
			schema = fmt.Sprint(it.ValueDecoding.GetSchemaId())
		}
		fmt.Println(order(it), it.Topic, it.Partition, it.Offset, it.Retries, len(records), show(it.Key), show(it.Value),
			cmp.Or(strings.Join(headers, ","), "-"), cmp.Or(it.TraceContext()["traceparent"], "-"), schema)
		if has("output") {
			outputs = append(outputs, topicwire.Output{Topic: args["output"], Key: it.Key, Value: it.Value, Headers: it.Headers})
		}
	}
	return outputs, nil
}

func handle(ctx context.Context, record topicwire.Record) ([]topicwire.Output, error) {
	return handleBatch(ctx, []topicwire.Record{record})
}

func subscription() topicwire.Subscription {
	subscription := topicwire.Subscription{
		Topics: []string{args["topic"]}, Group: args["group"], Queue: args["queue"], Broadcast: args["broadcast"],
		Start:       map[string]topicwire.Start{"earliest": topicwire.Earliest}[args["start"]],
		Concurrency: number("concurrency"), OnePerKey: has("one_per_key"),
		MaxAttempts: number("max_attempts"), DeadLetterTopic: args["dead_letter_topic"],
		Backoff:       []time.Duration{millis("backoff_ms", 20)},
		Transactional: has("transactional"), Decode: has("decode"), StopAtEnd: has("stop_at_end"),
		MaxProcessingTime: millis("max_processing_ms", 0),
		BatchSize:         number("batch_size"), BatchWait: millis("batch_wait_ms", 0),
		Open: &pb.Open{
			Window:       &pb.Window{AckTimeout: durationpb.New(millis("ack_timeout_ms", 300_000))},
			DrainTimeout: durationpb.New(millis("drain_timeout_ms", 20_000)),
		},
	}
	if has("key_prefix") {
		subscription.Filter = &pb.RecordFilter{KeyPrefixes: []string{args["key_prefix"]}}
	}
	return subscription
}

func produce(ctx context.Context, client *topicwire.Client) error {
	defer client.Close()
	topic := args["topic"]
	first := topicwire.Output{Topic: topic, Value: []byte{}, Headers: []topicwire.Header{{Name: "a"}, {Name: "a", Value: []byte{}}}}
	results, err := client.Produce(ctx, first, topicwire.Output{Topic: topic, Key: []byte("é")})
	if err != nil {
		return err
	}
	fmt.Println(results[0].GetOffset(), results[1].GetOffset())
	connection, _ := client.Conn()
	request := &pb.ListTopicsRequest{Topics: &pb.TopicFilter{Names: []string{topic}}}
	page, err := pb.NewTopicServiceClient(connection).ListTopics(ctx, request)
	if err == nil {
		fmt.Println(page.Topics[0].Name)
	}
	return err
}

func main() {
	for _, argument := range os.Args[1:] {
		name, value, _ := strings.Cut(argument, "=")
		args[name] = value
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	client := &topicwire.Client{Address: args["address"], ConnectTimeout: millis("connect_timeout_ms", 0)}
	client.AllowPlaintextToken = has("allow_plaintext_token")
	if pem, err := os.ReadFile(args["ca"]); err == nil {
		client.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		client.TLS.RootCAs.AppendCertsFromPEM(pem)
	}
	if pair, err := tls.LoadX509KeyPair(args["cert"], args["key"]); err == nil {
		client.TLS.Certificates = []tls.Certificate{pair}
	}
	if has("token_file") {
		client.Token = func(context.Context) (string, error) {
			token, err := os.ReadFile(args["token_file"])
			return string(token), err
		}
	}
	var err error
	switch {
	case has("by_hand"):
		headers := []topicwire.Header{{Name: "order", Value: []byte("7")}, {Name: "traceparent", Value: []byte("t")}}
		_, err = handle(ctx, topicwire.Record{Topic: "test", Key: []byte{}, Value: []byte("v"), Headers: headers})
	case has("produce"):
		err = produce(ctx, client)
	case has("batch_size"):
		err = client.TransformBatches(ctx, subscription(), handleBatch)
	default:
		err = client.Transform(ctx, subscription(), handle)
	}
	if failure := (*topicwire.Error)(nil); errors.As(err, &failure) {
		log.Fatalf("failed with %d [%s] %v", failure.Code, failure.Reason, failure)
	} else if err != nil {
		log.Fatal(err)
	}
}
