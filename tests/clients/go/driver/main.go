package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"topicwire"
	pb "topicwire/v1"
)

var (
	args        = map[string]string{}
	failPercent float64
	logFile     *os.File
)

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
	} else if len(data) > 1000 {
		return fmt.Sprint("n", len(data))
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

func isIn(name string, record topicwire.Record) bool {
	return slices.Contains(strings.Split(args[name], ","), order(record))
}

func isMultiple(name string, record topicwire.Record) bool {
	position, err := strconv.Atoi(order(record))
	return err == nil && has(name) && position%number(name) == 0
}

func isInRange(name string, record topicwire.Record) bool {
	var first, last int
	_, noRange := fmt.Sscanf(args[name], "%d-%d", &first, &last)
	position, err := strconv.Atoi(order(record))
	return noRange == nil && err == nil && first <= position && position <= last
}

// unprintable is an error whose text panics with another such error.
type unprintable struct{}

func (unprintable) Error() string { panic(unprintable{}) }

func failOddly(record topicwire.Record) ([]topicwire.Output, error) {
	position, _ := strconv.Atoi(order(record))
	switch position % 4 {
	case 0:
		return nil, errors.New(strings.Repeat("é", 20_000_000))
	case 1:
		return nil, errors.New("not \xff\xed\xa0\x80 UTF-8")
	case 3:
		return []topicwire.Output{{Topic: "\xff"}}, nil
	}
	switch position / 4 % 4 {
	case 0:
		runtime.Goexit()
	case 1:
		return nil, unprintable{}
	case 2:
		return nil, (*topicwire.Nack)(nil)
	}
	panic(nil)
}

func wait(ctx context.Context, records []topicwire.Record) error {
	time.Sleep(millis("busy_ms", 0))
	if slices.ContainsFunc(records, func(it topicwire.Record) bool { return isIn("hang", it) }) {
		fmt.Fprintln(os.Stderr, "hangs")
		select {}
	}
	if slices.ContainsFunc(records, func(it topicwire.Record) bool { return isIn("hold", it) }) {
		log.Print("holds")
		for _, err := os.Stat(args["hold_file"]); err == nil; _, err = os.Stat(args["hold_file"]) {
			if err := sleep(ctx, 20*time.Millisecond); err != nil {
				return err
			}
		}
	}
	if position, _ := strconv.Atoi(order(records[0])); has("work_ms") && position >= number("work_from") {
		log.Print("began")
		return sleep(ctx, millis("work_ms", 0))
	}
	return nil
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		log.Print("was cancelled")
		return ctx.Err()
	}
}

func line(it topicwire.Record, batchSize int) string {
	var headers []string
	for _, header := range it.Headers {
		headers = append(headers, header.Name+"="+show(header.Value))
	}
	schema := "-"
	if it.ValueDecoding != nil {
		schema = fmt.Sprint(it.ValueDecoding.GetSchemaId())
	}
	return fmt.Sprintln(order(it), it.Topic, it.Partition, it.Offset, it.Retries, batchSize, show(it.Key), show(it.Value),
		cmp.Or(strings.Join(headers, ","), "-"), cmp.Or(it.TraceContext()["traceparent"], "-"), schema)
}

func handleBatch(ctx context.Context, records []topicwire.Record) (outputs []topicwire.Output, err error) {
	if err := wait(ctx, records); err != nil {
		return nil, err
	}
	if _, err := os.Stat(args["outage_file"]); err == nil {
		if len(records) > 1 || !isMultiple("ignore_every", records[0]) {
			fmt.Fprintln(os.Stderr, "attempt")
			return nil, errors.New("the database is down")
		}
	}
	for _, record := range records {
		isBad := isIn("fail_always", record) || isMultiple("fail_every", record) || isInRange("fail_range", record)
		switch {
		case isIn("hopeless", record):
			return nil, fmt.Errorf("wrapped: %w", &topicwire.Nack{Reason: "hopeless", DeadLetter: true})
		case isBad && has("name_culprit"):
			return nil, &topicwire.Nack{Reason: "cannot handle " + order(record), Record: &record}
		case isBad || rand.Float64()*100 < failPercent:
			return nil, errors.New("cannot handle " + order(record))
		case isIn("fail_once", record) && record.Retries == 0:
			panic("cannot handle " + order(record))
		case isIn("throw_oddly", record) && record.Retries == 0:
			return failOddly(record)
		}
	}
	var lines []byte
	for _, it := range records {
		lines = append(lines, line(it, len(records))...)
		if has("output_bytes") {
			it.Value = make([]byte, number("output_bytes"))
		}
		if has("output") {
			outputs = append(outputs, topicwire.Output{Topic: args["output"], Key: it.Key, Value: it.Value, Headers: it.Headers})
			if has("encode") {
				outputs[len(outputs)-1].Encode = &pb.Encode{}
			}
		}
	}
	if logFile != nil {
		if _, err := logFile.Write(lines); err != nil {
			log.Fatal(err)
		}
	}
	_, err = os.Stdout.Write(lines)
	return outputs, err
}

var lastOrder []byte

func handle(ctx context.Context, record topicwire.Record) ([]topicwire.Output, error) {
	outputs, err := handleBatch(ctx, []topicwire.Record{record})
	if has("reuse") {
		clear(lastOrder)
		for _, header := range record.Headers {
			if header.Name == "order" && len(outputs) > 0 {
				lastOrder = header.Value
			}
		}
	}
	return outputs, err
}

func subscription() topicwire.Subscription {
	orders := map[string]topicwire.Order{
		"none": topicwire.OrderNone, "key": topicwire.OrderKey, "partition": topicwire.OrderPartition,
	}
	subscription := topicwire.Subscription{
		Topics: []string{args["topic"]}, Group: args["group"], Queue: args["queue"], Broadcast: args["broadcast"],
		Start:       map[string]topicwire.Start{"earliest": topicwire.Earliest}[args["start"]],
		InstanceID:  args["instance_id"],
		Concurrency: number("concurrency"), OnePerKey: has("one_per_key"),
		MaxAttempts: number("max_attempts"), DeadLetterTopic: args["dead_letter_topic"],
		Order: orders[args["order"]], RetryTopic: args["retry_topic"], DisableCircuitBreaker: has("no_circuit_breaker"),
		Transactional: has("transactional"), Decode: has("decode"), StopAtEnd: has("stop_at_end"),
		MaxProcessingTime: millis("max_processing_ms", 0),
		BatchSize:         number("batch_size"), BatchWait: millis("batch_wait_ms", 0),
		Open: &pb.Open{
			Window:       &pb.Window{AckTimeout: durationpb.New(millis("ack_timeout_ms", 300_000))},
			DrainTimeout: durationpb.New(millis("drain_timeout_ms", 20_000)),
		},
	}
	if !has("default_backoff") {
		subscription.Backoff = []time.Duration{millis("backoff_ms", 20)}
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
	failPercent, _ = strconv.ParseFloat(args["fail_percent"], 64)
	var err error
	if has("log_file") {
		if logFile, err = os.OpenFile(args["log_file"], os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); err != nil {
			log.Fatal(err)
		}
	}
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
